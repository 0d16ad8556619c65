// What the audit library needs of std::filesystem, which would bring locales with it.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace ctxbroker::loader {

[[nodiscard]] inline bool has_folder(std::string_view path) {
  return path.find('/') != std::string_view::npos;
}

[[nodiscard]] inline std::string_view folder_of(std::string_view path) {
  return has_folder(path) ? path.substr(0, path.rfind('/')) : "";
}

[[nodiscard]] inline std::string_view file_name_of(std::string_view path) {
  return has_folder(path) ? path.substr(path.rfind('/') + 1) : path;
}

/// Empty if `path` is no symbolic link.
[[nodiscard]] inline std::string link_target(const char* path) {
  std::string target(PATH_MAX, '\0');
  target.resize(std::max<ssize_t>(readlink(path, target.data(), target.size()), 0));
  return target;
}

using FileId = std::pair<dev_t, ino_t>;

[[nodiscard]] inline std::optional<FileId> file_id(const std::string& path) {
  struct stat facts {};
  if (stat(path.c_str(), &facts) != 0) return std::nullopt;
  return FileId{facts.st_dev, facts.st_ino};
}

}  // namespace ctxbroker::loader
