#pragma once

#include <elf.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ipc/base/mapped_file.hpp"

namespace ctxbroker::loader {

/// The machine that this code was built for, as in an ELF header.
[[nodiscard]] Elf64_Half own_machine();

/// A shared library, read as the dynamic loader reads it, but not loaded. A file that is damaged,
/// or for another machine, has no segments and no symbols.
class ElfFile {
 public:
  explicit ElfFile(const std::string& path);

  [[nodiscard]] bool is_library() const { return !segments_.empty(); }

  /// The names of the symbols of `type`, such as STT_FUNC, that the library defines for others.
  /// They are valid while this object lives.
  [[nodiscard]] std::vector<std::string_view> exports(unsigned char type) const;

  /// The first segment of `type`, such as PT_TLS.
  [[nodiscard]] std::optional<Elf64_Phdr> segment(Elf64_Word type) const;

  /// The value of `tag`, such as DT_FLAGS, in the dynamic section.
  [[nodiscard]] std::optional<Elf64_Xword> dynamic_value(Elf64_Sxword tag) const;

 private:
  /// Where in the file the table is whose address `tag` gives.
  [[nodiscard]] std::optional<Elf64_Off> table(Elf64_Sxword tag) const;
  [[nodiscard]] std::uint64_t symbol_count() const;

  ipc::MappedFile file_;
  std::vector<Elf64_Phdr> segments_;
};

}  // namespace ctxbroker::loader
