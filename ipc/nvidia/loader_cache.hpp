// Reads the index of libraries that ldconfig writes for the dynamic loader.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "ipc/base/mapped_file.hpp"

namespace ctxbroker::ipc {

/// The paths that `cache_path` lists for the library `name`, in the order of the dynamic loader's
/// preference. Builds for particular CPUs are left out, but those for other architectures are not.
[[nodiscard]] inline std::vector<std::string> cached_libraries(
    std::string_view name, const std::string& cache_path = "/etc/ld.so.cache") {
  struct OldHeader {
    std::array<char, 12> magic;
    std::uint32_t entries;
  };
  struct Header {
    std::array<char, 20> magic;
    std::uint32_t entries;
    std::array<std::uint32_t, 6> unused;
  };
  struct Entry {
    std::uint32_t flags, name, path, unused;  // Strings are at offsets from the Header.
    std::uint64_t cpu_features;
  };
  const auto has_magic = [](const auto& header, std::string_view magic) {
    return header && std::string_view(header->magic.data(), magic.size()) == magic;
  };

  const MappedFile cache(cache_path);
  std::uint64_t start = 0;
  // Before glibc 2.32, a table in an older format came first.
  if (const auto old = cache.read<OldHeader>(0); has_magic(old, "ld.so-1.7.0")) {
    constexpr std::uint64_t kOldEntryBytes = 12;
    start = (sizeof(OldHeader) + old->entries * kOldEntryBytes + 7) / 8 * 8;
  }
  const auto header = cache.read<Header>(start);
  if (!has_magic(header, "glibc-ld.so.cache1.1")) return {};
  std::vector<std::string> paths;
  for (std::uint32_t index = 0; index < header->entries; ++index) {
    const auto entry = cache.read<Entry>(start + sizeof(Header), index);
    if (!entry) break;
    if (entry->cpu_features != 0 || cache.text(start + entry->name) != name) continue;
    if (const auto path = cache.text(start + entry->path); !path.empty()) paths.emplace_back(path);
  }
  return paths;
}

}  // namespace ctxbroker::ipc
