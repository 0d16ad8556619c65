#pragma once

#include "broker/driver/elf_file.hpp"
#include "broker/driver/host/loaded_library.hpp"

namespace ctxbroker::broker::host {

/// A loaded host build, moved whole into a VariableStorage and run from there. Its code finds its
/// variables by their distance, so only then do kernels see them at addresses that last. The
/// original stays loaded for its thread-local variables.
class LibraryCopy {
 public:
  /// The room that a copy needs. Throws a Failure with the reason why none can be made.
  [[nodiscard]] static std::uint64_t measure(const ElfFile& elf);

  /// `original` was loaded from `image`, has not run, and must outlive the copy.
  LibraryCopy(Bytes image, const LoadedLibrary& original, VariablePlace storage);
  LibraryCopy(const LibraryCopy&) = delete;
  ~LibraryCopy();

  /// Fills the storage, except for variables that are initialized already.
  void write();
  [[nodiscard]] Address translate(Address in_original) const {
    return in_original - original_.base() + storage_.address;
  }

 private:
  struct Part {
    std::uint64_t offset, size;
    bool is_code;
  };
  struct Layout {
    explicit Layout(const ElfFile& elf);

    std::vector<Part> parts;
    std::uint64_t variables = ~0ULL;  // The offset from which there is nothing else.
    std::uint64_t bytes = 0;
  };

  [[nodiscard]] bool protect_code(int protection) const;

  Layout layout_;
  const LoadedLibrary& original_;
  VariablePlace storage_;
  bool written_ = false;
};

}  // namespace ctxbroker::broker::host
