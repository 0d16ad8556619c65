#include "ipc/nvidia_library.hpp"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <vector>

#include "ipc/failure.hpp"

namespace ctxbroker::ipc {
namespace {

constexpr const char* kName = "libcuda.so.1";

bool is_drop_in(const std::filesystem::path& library) {
  std::error_code ignored;
  return std::filesystem::weakly_canonical(library, ignored).parent_path().filename() ==
         "ctxbroker";
}

/// Existing files, in the loader's order.
std::vector<std::string> candidates() {
  std::vector<std::string> paths;
  const char* const variable = std::getenv("LD_LIBRARY_PATH");
  std::istringstream folders(variable != nullptr ? variable : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (!folder.empty()) paths.push_back(text(folder, '/', kName));
  }
  // The loader's cache holds whole paths, each ending in a NUL.
  std::ifstream cache("/etc/ld.so.cache", std::ios::binary);
  for (std::string entry; std::getline(cache, entry, '\0');) {
    if (entry.starts_with('/') && entry.ends_with("/libcuda.so.1")) paths.push_back(entry);
  }
  for (const char* folder :
       {"/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64", "/usr/lib"}) {
    paths.push_back(text(folder, '/', kName));
  }
  std::erase_if(paths, [](const std::string& path) { return access(path.c_str(), R_OK) != 0; });
  return paths;
}

/// The path of the libcuda.so.1 that was loaded first, if any.
std::string loaded_path() {
  void* const library = dlopen(kName, RTLD_LAZY | RTLD_NOLOAD);
  const link_map* map = nullptr;
  return library != nullptr && dlinfo(library, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : "";
}

}  // namespace

bool load_drop_in_if_first() {
  if (const std::string loaded = loaded_path(); !loaded.empty()) return is_drop_in(loaded);
  const std::vector<std::string> paths = candidates();
  return !paths.empty() && is_drop_in(paths[0]) && dlopen(paths[0].c_str(), RTLD_NOW) != nullptr;
}

void* open_nvidia_library() {
  if (const char* const chosen = std::getenv("CTXBROKER_LIBCUDA");
      chosen != nullptr && *chosen != '\0') {
    if (void* const library = is_drop_in(chosen) ? nullptr : dlopen(chosen, RTLD_NOW))
      return library;
    throw Failure(Code::kNoDevice, "no GPU: cannot load ", printable(chosen),
                  "; set CTXBROKER_LIBCUDA to NVIDIA's libcuda.so.1, or unset it");
  }
  std::vector<std::string> paths = candidates();
  if (const std::string loaded = loaded_path(); !loaded.empty())
    paths.insert(paths.begin(), loaded);
  for (const std::string& path : paths) {
    if (void* const library = is_drop_in(path) ? nullptr : dlopen(path.c_str(), RTLD_NOW))
      return library;
  }
  throw Failure(Code::kNoDevice, "no GPU: the NVIDIA driver (libcuda.so.1) is not installed; ",
                "install it, or use --backend host");
}

}  // namespace ctxbroker::ipc
