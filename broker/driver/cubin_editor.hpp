// Makes a changed copy of a cubin. The bytes are a user's, and every flaw throws a Failure.
#pragma once

#include <map>
#include <set>

#include "broker/driver/elf_file.hpp"

namespace ctxbroker::broker {

/// A place where NVIDIA's driver writes the address of a symbol.
struct Relocation {
  /// Whether the place is the target of a call instruction.
  [[nodiscard]] bool is_call() const;

  const ElfFile::Section* table;
  std::uint64_t offset_in_table;
  const ElfFile::Section* target;
  std::uint64_t offset;
  std::uint32_t type;
  const ElfFile::Symbol* symbol;
  std::int64_t addend;
};

/// Those in the sections that go to the GPU.
[[nodiscard]] std::vector<Relocation> relocations_of(const ElfFile& elf);

/// From sm_100, a cubin has a second description of its code, from which the driver can make code
/// for a related GPU. The names of its sections start with this.
inline constexpr std::string_view kSecondView = ".nv.merc";

/// All offsets are those of the original, which must outlive the editor.
class CubinEditor {
 public:
  explicit CubinEditor(const ElfFile& elf);

  /// The section, with the writes so far.
  [[nodiscard]] ipc::Bytes contents(const ElfFile::Section& section) const;
  void write(const ElfFile::Section& section, std::uint64_t offset, ipc::Bytes bytes);
  void append(const ElfFile::Section& section, ipc::Bytes bytes);
  /// For a section that takes no room in the file.
  void shrink(const ElfFile::Section& section, std::uint64_t size);
  /// Writes what the driver would if the symbol were at `address`, and removes the relocation.
  void resolve(const Relocation& relocation, std::uint64_t address);

  /// The new cubin, followed by a NUL.
  [[nodiscard]] std::vector<std::byte> finish() &&;

 private:
  [[nodiscard]] Elf64_Shdr& header_of(const ElfFile::Section& section);
  void remove_second_view_of_resolved();
  void remove_relocations();

  const ElfFile& elf_;
  bool has_second_view_;
  std::vector<std::byte> bytes_;
  std::vector<Elf64_Shdr> headers_;
  std::map<std::uint64_t, std::vector<std::byte>> insertions_;  // By their offset in the file.
  std::set<std::uint64_t> resolved_;  // The offsets in the file that resolve() has written.
  std::map<const ElfFile::Section*, std::set<std::uint64_t>> removed_;  // Offsets in each table.
};

}  // namespace ctxbroker::broker
