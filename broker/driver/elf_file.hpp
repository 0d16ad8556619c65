#pragma once

#include <elf.h>

#include <string_view>
#include <vector>

#include "ipc/base/bytes.hpp"

namespace ctxbroker::broker {

/// The sections and symbols of a 64-bit ELF file from a user. It refers to the file's bytes.
struct ElfFile {
  /// A longer name is cut, so that reading a file takes time in proportion to its size.
  static constexpr std::size_t kMaxNameBytes = 16 << 10;

  struct Section {
    std::string_view name;
    Elf64_Shdr header;
    ipc::Bytes contents;  ///< Empty if the file holds none.
  };
  struct Symbol {
    std::string_view name;
    Elf64_Sym entry;
    const Section* section;  ///< Null if the file does not define the symbol in one.
  };

  /// Throws kInvalidImage if the file is corrupt, or has no table of symbols.
  explicit ElfFile(ipc::Bytes file);
  ElfFile(const ElfFile&) = delete;

  /// Null if there is none of this name.
  [[nodiscard]] const Section* find_section(std::string_view name) const;
  /// Names and sections may overlap in the file, so their total needs a limit of its own.
  [[nodiscard]] bool is_in_proportion() const;

  ipc::Bytes bytes;
  Elf64_Ehdr header;
  std::vector<Section> sections;
  std::vector<Symbol> symbols;
};

}  // namespace ctxbroker::broker
