#pragma once

#include <link.h>

#include "broker/driver/driver.hpp"

namespace ctxbroker::broker::host {

/// A host build of kernels in the dynamic loader, with variables of its own.
class LoadedLibrary {
 public:
  /// Throws kInvalidImage.
  explicit LoadedLibrary(Bytes image);
  LoadedLibrary(const LoadedLibrary&) = delete;
  ~LoadedLibrary();

  /// What the loader has added to the addresses in the file.
  [[nodiscard]] Address base() const { return map_->l_addr; }
  /// A symbol of this library itself, not of those that it needs. The address is 0 if it has none.
  [[nodiscard]] ipc::Placement find(const std::string& name, int type = STT_NOTYPE) const;
  /// Makes the library call `replacement(name)` for each function that it imports, unless that is
  /// null.
  void redirect(void* (*replacement)(std::string_view name));
  /// Those that the loader has applied.
  [[nodiscard]] std::vector<Elf64_Rela> relocations() const;

 private:
  /// The value of an entry of the dynamic section, or 0.
  [[nodiscard]] std::uint64_t dynamic_value(std::int64_t tag) const;
  template <class T>
  [[nodiscard]] const T* dynamic_table(std::int64_t tag) const;

  void* library_;
  link_map* map_ = nullptr;
};

}  // namespace ctxbroker::broker::host
