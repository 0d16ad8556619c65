#pragma once

#include <algorithm>
#include <cstdint>

namespace ctxbroker::ipc {

inline constexpr std::uint64_t kMaxSessions = 4096;

/// How many sessions a broker serves if it may have this many files open. The worker holds two
/// descriptors for each session, and needs some for the driver and for links to other brokers.
[[nodiscard]] constexpr std::uint64_t sessions_that_fit(std::uint64_t open_files) {
  const std::uint64_t kept_back = std::min<std::uint64_t>(256, open_files / 2);
  return std::min((open_files - kept_back) / 2, kMaxSessions);
}

}  // namespace ctxbroker::ipc
