#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>

#include "ipc/base/fd.hpp"

namespace ctxbroker::ipc {

/// A file whose contents are not trusted: every read is checked against the file's size.
class MappedFile {
 public:
  /// Anything but a readable regular file counts as empty.
  explicit MappedFile(const std::string& path) {
    const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
    struct stat facts {};
    if (!file || fstat(file.get(), &facts) != 0 || !S_ISREG(facts.st_mode)) return;
    const auto size = static_cast<std::size_t>(facts.st_size);
    const void* const start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
    if (start != MAP_FAILED) bytes_ = {static_cast<const char*>(start), size};
  }
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile() {
    if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
  }

  /// Element `index` of an array of T that starts at `offset`. Nothing if the file ends first.
  template <class T>
  [[nodiscard]] std::optional<T> read(std::uint64_t offset, std::uint64_t index = 0) const {
    if (offset > bytes_.size() || index >= (bytes_.size() - offset) / sizeof(T)) return {};
    T value;
    std::memcpy(&value, bytes_.data() + offset + index * sizeof(T), sizeof(T));
    return value;
  }

  /// The NUL-terminated string at `offset`. Empty if the file ends first, or no path is that long.
  [[nodiscard]] std::string_view text(std::uint64_t offset) const {
    constexpr std::size_t kLongest = 4096;
    const std::string_view rest = offset < bytes_.size() ? bytes_.substr(offset, kLongest) : "";
    const std::size_t end = rest.find('\0');
    return rest.substr(0, end != std::string_view::npos ? end : 0);
  }

 private:
  std::string_view bytes_;
};

}  // namespace ctxbroker::ipc
