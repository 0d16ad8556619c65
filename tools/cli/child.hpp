#pragma once

#include <functional>
#include <optional>
#include <string>

namespace ctxbroker::cli {

/// Runs `body` in a forked child and waits for it. Returns why it failed, if it threw or died.
/// The child does not outlive the caller, which must have one thread.
///
/// Unlike a WorkerGroup, this leaves the caller's signals as they were, for a command to inherit.
[[nodiscard]] std::optional<std::string> try_in_child(const std::function<void()>& body);

}  // namespace ctxbroker::cli
