#include "clientlib/core/real_nccl.hpp"

#include <link.h>

#include <filesystem>

#include "ipc/nvidia/nccl_paths.hpp"

namespace ctxbroker::core {
namespace {

namespace fs = std::filesystem;

/// Empty if PyTorch is not loaded.
fs::path torch_folder() {
  const char* found = "";
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t /*size*/, void* result) {
        if (!std::string_view(library->dlpi_name).ends_with("/libtorch_cuda.so")) return 0;
        *static_cast<const char**>(result) = library->dlpi_name;
        return 1;
      },
      static_cast<void*>(&found));
  return fs::path(found).parent_path();
}

}  // namespace

std::string real_nccl_candidates() {
  std::string lines;
  for (const std::string& path : ipc::nccl_paths(torch_folder))
    lines += (lines.empty() ? "" : "\n") + path;
  return lines;
}

}  // namespace ctxbroker::core
