#include "clientlib/core/real_nccl.hpp"

#include <link.h>

#include <cstdlib>
#include <filesystem>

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
  std::error_code missing;
  if (const char* const choice = std::getenv("CTXBROKER_NCCL");
      choice != nullptr && *choice != '\0') {
    // The broker has another working directory.
    return std::string_view(choice).find('/') == std::string_view::npos
               ? choice
               : fs::absolute(choice, missing).string();
  }
  std::string candidates;
  if (const fs::path torch = torch_folder(); !torch.empty()) {
    // Where pip, a build from source and conda put it.
    for (const char* const folder : {"../../nvidia/nccl/lib", ".", "../../../.."}) {
      const fs::path library = fs::canonical(torch / folder / "libnccl.so.2", missing);
      if (!missing) candidates += library.string() + '\n';
    }
  }
  return candidates + "libnccl.so.2";
}

}  // namespace ctxbroker::core
