// The broker's log. Pass users' text through ipc::printable() first.
#pragma once

#include <string>

#include "ipc/failure.hpp"

namespace ctxbroker::broker {

enum class Severity { kInfo, kWarning, kError };

/// Writes one line to standard error.
void log_line(Severity severity, const std::string& line);

template <class... Parts>
void log(Severity severity, const Parts&... parts) {
  log_line(severity, ipc::text(parts...));
}

}  // namespace ctxbroker::broker
