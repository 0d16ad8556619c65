#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace ctxbroker::cli {

/// The settings that hold a broker's process back, such as "nice level 19". A setting that differs
/// from one machine to the next counts only if it is worse than this process's own. Empty if the
/// process is gone.
[[nodiscard]] std::vector<std::string> handicaps_of(pid_t pid);

}  // namespace ctxbroker::cli
