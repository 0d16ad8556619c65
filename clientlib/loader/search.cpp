#include "clientlib/loader/search.hpp"

#include <dlfcn.h>

#include "clientlib/loader/elf_file.hpp"
#include "clientlib/loader/paths.hpp"

namespace ctxbroker::loader {
namespace {

/// RPATHs, LD_LIBRARY_PATH as the process found it, the RUNPATH and the system's folders.
std::vector<std::string> search_folders(link_map& requester) {
  Dl_serinfo size{};
  if (dlinfo(&requester, RTLD_DI_SERINFOSIZE, &size) != 0) return {};
  std::vector<Dl_serinfo> buffer(size.dls_size / sizeof size + 1, size);
  if (dlinfo(&requester, RTLD_DI_SERINFO, buffer.data()) != 0) return {};
  std::vector<std::string> folders;
  const Dl_serpath* const entries = buffer.front().dls_serpath;
  for (unsigned index = 0; index < size.dls_cnt; ++index) {
    folders.emplace_back(entries[index].dls_name);
  }
  return folders;
}

}  // namespace

std::vector<std::string> find_libraries(link_map& requester, std::string_view name) {
  std::vector<std::string> paths = search_folders(requester);
  for (std::string& path : paths) path.append("/").append(name);
  for (std::string& path : cached_libraries(name)) paths.push_back(std::move(path));
  std::erase_if(paths, [](const std::string& path) { return !ElfFile(path).is_library(); });
  return paths;
}

std::string expand_origin(const link_map& requester, std::string_view path) {
  for (const std::string_view origin : {"$ORIGIN/", "${ORIGIN}/"}) {
    if (!path.starts_with(origin)) continue;
    // The program itself has no name.
    const std::string file =
        *requester.l_name != '\0' ? requester.l_name : link_target("/proc/self/exe");
    return std::string(folder_of(file)).append("/").append(path.substr(origin.size()));
  }
  return std::string(path);
}

}  // namespace ctxbroker::loader
