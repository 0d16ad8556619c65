#pragma once

#include <functional>

namespace ctxbroker::tools {

/// Runs a tool's `body` and returns the exit status. An exception becomes one printable line on
/// stderr, with status 2 for std::invalid_argument and 1 otherwise. After Interrupted the process
/// dies of that signal, so that a calling shell stops too.
[[nodiscard]] int run_tool(const std::function<void()>& body) noexcept;

}  // namespace ctxbroker::tools
