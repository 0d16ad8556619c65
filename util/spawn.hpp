#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace ctxbroker::util {

struct SpawnRequest {
  std::string program;                 ///< A path, or a name to look for on the PATH.
  std::vector<std::string> arguments;  ///< The first is the program's name for itself.
  /// NAME=VALUE entries, in place of this process's own.
  std::optional<std::vector<std::string>> environment;
  /// In this order, each first descriptor becomes the child's second.
  std::vector<std::pair<int, int>> descriptors;
  /// Gives the child a session of its own, no input, and no blocked signals.
  bool detached = false;
};

/// Starts a child without copying this process. Throws std::system_error.
[[nodiscard]] pid_t spawn(SpawnRequest request);

/// The words as exec takes them, with a null pointer at the end. They point into `words`.
[[nodiscard]] std::vector<char*> c_strings(std::vector<std::string>& words);

}  // namespace ctxbroker::util
