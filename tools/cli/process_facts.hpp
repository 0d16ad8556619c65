// What /proc says about another process, which may exit at any moment.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ctxbroker::cli {

[[nodiscard]] std::vector<pid_t> all_processes();

struct Identity {
  std::string name;  ///< Any bytes: a process chooses it.
  pid_t parent = 0;
  std::uint64_t start = 0;  ///< In clock ticks since boot.
};

/// Nothing if the process is gone.
[[nodiscard]] std::optional<Identity> identity_of(pid_t pid);

/// The NAME=VALUE entries with which its program started, or nothing if we may not read them.
/// There are none in the middle of an exec.
[[nodiscard]] std::optional<std::vector<std::string>> environment_of(pid_t pid);

/// The value of `name` among such entries.
[[nodiscard]] std::optional<std::string> value_of(const std::vector<std::string>& environment,
                                                  const std::string& name);

/// Whether the process maps the file with exactly this path.
[[nodiscard]] bool maps_file(pid_t pid, std::string_view path);

}  // namespace ctxbroker::cli
