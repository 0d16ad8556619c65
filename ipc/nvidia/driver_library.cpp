#include "ipc/nvidia/driver_library.hpp"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <filesystem>
#include <sstream>
#include <vector>

#include "ipc/base/failure.hpp"
#include "ipc/nvidia/loader_cache.hpp"
#include "util/setting.hpp"

namespace ctxbroker::ipc {
namespace {

constexpr const char* kName = "libcuda.so.1";

bool is_drop_in(const std::filesystem::path& library) {
  std::error_code ignored;
  return is_drop_in_folder(
      std::filesystem::weakly_canonical(library, ignored).parent_path().native());
}

/// Existing files, in the loader's order.
std::vector<std::string> candidates(const char* name = kName) {
  std::vector<std::string> paths;
  std::istringstream folders{std::string(util::setting("LD_LIBRARY_PATH"))};
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (!folder.empty()) paths.push_back(text(folder, '/', name));
  }
  for (std::string& path : cached_libraries(name)) paths.push_back(std::move(path));
  for (const char* folder :
       {"/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64", "/usr/lib"}) {
    paths.push_back(text(folder, '/', name));
  }
  std::erase_if(paths, [](const std::string& path) { return access(path.c_str(), R_OK) != 0; });
  return paths;
}

/// The path of the libcuda.so.1 that was loaded first, if any.
std::string loaded_path() {
  void* const library = dlopen(kName, RTLD_LAZY | RTLD_NOLOAD);
  const link_map* map = nullptr;
  if (library == nullptr || dlinfo(library, RTLD_DI_LINKMAP, &map) != 0) return "";
  // A generated library has the name, and leaves the calls that we know to the drop-in.
  Dl_info drop_in{};
  if (is_generated_library(map->l_name) && dladdr(dlsym(library, "cuInit"), &drop_in) != 0) {
    return drop_in.dli_fname;
  }
  return map->l_name;
}

}  // namespace

void* open_nvidia_library(const char* name) {
  for (const std::string& path : candidates(name)) {
    if (void* const library = is_drop_in(path) ? nullptr : dlopen(path.c_str(), RTLD_NOW))
      return library;
  }
  return nullptr;
}

bool load_drop_in_if_first() {
  if (const std::string loaded = loaded_path(); !loaded.empty()) return is_drop_in(loaded);
  const std::vector<std::string> paths = candidates();
  return !paths.empty() && is_drop_in(paths[0]) && dlopen(paths[0].c_str(), RTLD_NOW) != nullptr;
}

void* open_nvidia_library() {
  if (const std::string chosen(util::setting("CTXBROKER_LIBCUDA")); !chosen.empty()) {
    if (void* const library = is_drop_in(chosen) ? nullptr : dlopen(chosen.c_str(), RTLD_NOW))
      return library;
    throw Failure(Code::kNoDevice, "no GPU: cannot load ", printable(chosen),
                  "; set CTXBROKER_LIBCUDA to NVIDIA's libcuda.so.1, or unset it");
  }
  const std::string loaded = loaded_path();
  const bool reuse = !loaded.empty() && !is_drop_in(loaded);
  if (void* const library = reuse ? dlopen(loaded.c_str(), RTLD_NOW) : open_nvidia_library(kName))
    return library;
  throw Failure(Code::kNoDevice, "no GPU: the NVIDIA driver (libcuda.so.1) is not installed; ",
                "install it, or use --backend host");
}

}  // namespace ctxbroker::ipc
