#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "ipc/folder.hpp"

namespace ctxbroker::core {

/// The NAME=VALUE entries for a broker that this process starts in `folder`. The broker serves
/// later clients too, so they are this process's own less the drop-ins, which lie in `drop_ins`,
/// and less whatever tunes or traces CUDA for one job.
[[nodiscard]] std::vector<std::string> broker_environment(const ipc::Folder& folder,
                                                          const std::filesystem::path& drop_ins);

}  // namespace ctxbroker::core
