#pragma once

#include <algorithm>
#include <cstdint>

namespace ctxbroker::ipc {

inline constexpr std::uint64_t kMaxSessions = 4096;

[[nodiscard]] constexpr std::uint64_t files_for_sessions(std::uint64_t open_files) {
  return open_files - std::min<std::uint64_t>(256, open_files / 2);
}

/// How many sessions a broker serves if it may have this many files open. The worker holds two
/// descriptors for each session, and needs some for the driver and for links to other brokers.
[[nodiscard]] constexpr std::uint64_t sessions_that_fit(std::uint64_t open_files) {
  return std::min(files_for_sessions(open_files) / 2, kMaxSessions);
}

/// How many descriptors the supervisor holds for its workers, beside each session's socket.
[[nodiscard]] constexpr std::uint64_t descriptors_that_fit(std::uint64_t open_files) {
  return files_for_sessions(open_files) - sessions_that_fit(open_files);
}

}  // namespace ctxbroker::ipc
