#include "clientlib/loader/own_files.hpp"

#include <dlfcn.h>

#include <array>

#include "clientlib/loader/paths.hpp"

namespace ctxbroker::loader {
namespace {

std::array<char, PATH_MAX> own_folder;

}  // namespace

void locate_own_files() {
  Dl_info self{};
  if (dladdr(&own_folder, &self) == 0) return;
  std::string path = self.dli_fname;
  if (!path.starts_with('/')) path = link_target("/proc/self/cwd") + '/' + path;
  folder_of(path).copy(own_folder.data(), own_folder.size() - 1);
}

std::string own_file(std::string_view relative) {
  return std::string(own_folder.data()).append("/").append(relative);
}

}  // namespace ctxbroker::loader
