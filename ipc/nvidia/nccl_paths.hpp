#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "util/setting.hpp"

namespace ctxbroker::ipc {

inline constexpr const char* kNcclName = "libnccl.so.2";

/// Where to look for NVIDIA's NCCL, best first: $CTXBROKER_NCCL alone, or else the copies that
/// belong to PyTorch and then the bare name. `find_torch()` gives the folder of PyTorch's
/// libraries, or an empty path, and is called only if needed.
template <class FindTorch>
[[nodiscard]] std::vector<std::string> nccl_paths(const FindTorch& find_torch) {
  namespace fs = std::filesystem;
  std::error_code missing;
  if (const std::string choice(util::setting("CTXBROKER_NCCL")); !choice.empty()) {
    // The broker has another working directory.
    return {choice.find('/') == std::string::npos ? choice
                                                  : fs::absolute(choice, missing).string()};
  }
  std::vector<std::string> paths;
  if (const fs::path torch = find_torch(); !torch.empty()) {
    // Where pip, a build from source and conda put it.
    for (const char* const folder : {"../../nvidia/nccl/lib", ".", "../../../.."}) {
      const fs::path library = fs::canonical(torch / folder / kNcclName, missing);
      if (!missing) paths.push_back(library);
    }
  }
  paths.emplace_back(kNcclName);
  return paths;
}

}  // namespace ctxbroker::ipc
