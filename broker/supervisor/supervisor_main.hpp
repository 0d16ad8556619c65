// The supervisor's entry point: finds the GPU, takes the lock, and detaches if asked.
#pragma once

#include <exception>

#include "broker/base/options.hpp"

namespace ctxbroker::broker {

/// Returns when the broker has stopped. Throws if it cannot start, or cannot start again.
void run_daemon(const Options& options);

[[nodiscard]] int exit_status_for(const std::exception& error);

}  // namespace ctxbroker::broker
