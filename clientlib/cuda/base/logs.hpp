// The driver's log of errors, which programs read through the cuLogs calls.
#pragma once

#include <string_view>

namespace ctxbroker::cuda {

/// Keeps the message, and passes it to each registered callback on this thread.
void log_error(std::string_view message);

}  // namespace ctxbroker::cuda
