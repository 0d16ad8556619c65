// What a process inherits besides its environment and its files.
#pragma once

namespace ctxbroker::broker {

/// Undoes what a client has set for its own job: its rlimits, scheduling, memory policy, umask and
/// signals. What the kernel does not let this process undo stays, and `ctxbroker doctor` names it.
/// Call it before there is a second thread.
void reset_process_settings();

}  // namespace ctxbroker::broker
