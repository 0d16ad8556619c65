#include "broker/driver/cubin_editor.hpp"

namespace ctxbroker::broker {
namespace {

using ipc::Bytes;
using Section = ElfFile::Section;

enum RelocationType : std::uint32_t {
  kAddress = 2,
  kGenericAddress = 4,
  kLowHalf = 56,
  kHighHalf = 57,
  kCall = 58,
  kSplitCall = 75,  // From sm_90.
};
constexpr std::uint32_t kSecondViewRelocations = SHT_LOPROC + 0x82;
/// Insertions are padded to this, so that code stays aligned within the file.
constexpr std::uint64_t kFileAlignment = 128;

void expect(bool holds) {
  if (!holds) throw ipc::Failure(ipc::Code::kInvalidImage, "its cubin is corrupt");
}

std::size_t entry_bytes(const Section& table) {
  return table.header.sh_type == SHT_REL ? sizeof(Elf64_Rel) : sizeof(Elf64_Rela);
}

Elf64_Rela entry_at(const Section& table, std::uint64_t offset) {
  expect(table.contents.size() - offset >= entry_bytes(table));
  Elf64_Rela entry{};
  std::memcpy(&entry, &table.contents[offset], entry_bytes(table));
  return entry;
}

const Section& target_of(const Section& table, const ElfFile& elf) {
  expect(table.header.sh_info < elf.sections.size());
  return elf.sections[table.header.sh_info];
}

/// The 128 bits of an instruction.
class Instruction {
 public:
  explicit Instruction(Bytes bytes) : words_(ipc::take<decltype(words_)>(bytes)) {}

  /// Puts the low bits of `value` in a field, which must be empty.
  void set(unsigned first, unsigned bits, std::uint64_t value) {
    for (unsigned bit = first; bit < first + bits; ++bit, value >>= 1) {
      expect((words_[bit / 64] >> bit % 64 & 1) == 0);
      words_[bit / 64] |= (value & 1) << bit % 64;
    }
  }
  [[nodiscard]] Bytes bytes() const { return ipc::bytes_of(words_); }

 private:
  std::array<std::uint64_t, 2> words_;
};

/// Where the bytes of a file go when more are inserted.
class NewOffsets {
 public:
  void insert(std::uint64_t offset, std::uint64_t size) { added_[offset] = total_ += size; }
  [[nodiscard]] std::uint64_t of(std::uint64_t offset) const {
    return offset + std::prev(added_.upper_bound(offset))->second;
  }

 private:
  std::map<std::uint64_t, std::uint64_t> added_{{0, 0}};
  std::uint64_t total_ = 0;
};

template <class T>
void put(std::vector<std::byte>& file, std::uint64_t offset, const T& value) {
  expect(offset <= file.size() && sizeof value <= file.size() - offset);
  std::memcpy(&file[offset], &value, sizeof value);
}

}  // namespace

bool Relocation::is_call() const { return type == kCall || type == kSplitCall; }

std::vector<Relocation> relocations_of(const ElfFile& elf) {
  std::vector<Relocation> relocations;
  for (const Section& table : elf.sections) {
    if (table.header.sh_type != SHT_REL && table.header.sh_type != SHT_RELA) continue;
    const Section& target = target_of(table, elf);
    if ((target.header.sh_flags & SHF_ALLOC) == 0) continue;
    expect(table.contents.size() == table.header.sh_size);
    for (std::uint64_t at = 0; at < table.contents.size(); at += entry_bytes(table)) {
      const Elf64_Rela entry = entry_at(table, at);
      expect(ELF64_R_SYM(entry.r_info) < elf.symbols.size());
      relocations.push_back({&table, at, &target, entry.r_offset,
                             static_cast<std::uint32_t>(ELF64_R_TYPE(entry.r_info)),
                             &elf.symbols[ELF64_R_SYM(entry.r_info)], entry.r_addend});
    }
  }
  return relocations;
}

CubinEditor::CubinEditor(const ElfFile& elf)
    : elf_(elf),
      has_second_view_(std::ranges::any_of(
          elf.sections,
          [](const Section& section) { return section.name.starts_with(kSecondView); })),
      bytes_(elf.bytes.begin(), elf.bytes.end()) {
  for (const Section& section : elf.sections) headers_.push_back(section.header);
}

Elf64_Shdr& CubinEditor::header_of(const Section& section) {
  return headers_[static_cast<std::size_t>(&section - elf_.sections.data())];
}

Bytes CubinEditor::contents(const Section& section) const {
  if (section.contents.empty()) return {};
  return Bytes(bytes_).subspan(section.header.sh_offset, section.contents.size());
}

void CubinEditor::write(const Section& section, std::uint64_t offset, Bytes bytes) {
  expect(offset < section.contents.size() && bytes.size() <= section.contents.size() - offset);
  std::ranges::copy(bytes, &bytes_[section.header.sh_offset + offset]);
}

void CubinEditor::append(const Section& section, Bytes bytes) {
  expect(!section.contents.empty());
  const std::uint64_t end = section.header.sh_offset + section.contents.size();
  std::vector<std::byte>& insertion = insertions_[end];
  // No other section that ends here has grown.
  expect(header_of(section).sh_size == section.contents.size() + insertion.size());
  ipc::append(insertion, bytes);
  header_of(section).sh_size += bytes.size();
}

void CubinEditor::shrink(const Section& section, std::uint64_t size) {
  expect(section.header.sh_type == SHT_NOBITS);
  header_of(section).sh_size = std::min(section.header.sh_size, size);
}

void CubinEditor::resolve(const Relocation& relocation, std::uint64_t address) {
  const Section& target = *relocation.target;
  expect(relocation.offset < target.contents.size());
  Bytes place = target.contents.subspan(relocation.offset);
  address += static_cast<std::uint64_t>(relocation.addend);
  const std::uint32_t type = relocation.type;
  if (type == kAddress || type == kGenericAddress) {
    expect(place.size() >= sizeof address);
    const auto present = ipc::take<std::uint64_t>(place);
    expect(present == 0 || relocation.table->header.sh_type == SHT_REL);
    write(target, relocation.offset, ipc::bytes_of(address + present));
  } else if ((type == kLowHalf || type == kHighHalf || relocation.is_call()) && !has_second_view_) {
    expect(place.size() >= sizeof(Instruction));
    Instruction instruction(place);
    if (type == kLowHalf) instruction.set(32, 32, address);
    if (type == kHighHalf) instruction.set(32, 32, address >> 32);
    if (type == kCall) instruction.set(34, 47, address >> 2);
    if (type == kSplitCall) {
      instruction.set(16, 8, address >> 2);
      instruction.set(34, 47, address >> 10);
    }
    write(target, relocation.offset, instruction.bytes());
  } else {
    throw ipc::Failure(ipc::Code::kNotSupported, "the broker cannot apply its relocation of type ",
                       type, " for '", ipc::printable(relocation.symbol->name), "'");
  }
  resolved_.insert(target.header.sh_offset + relocation.offset);
  removed_[relocation.table].insert(relocation.offset_in_table);
}

// Both views describe the same bytes of data in the file.
void CubinEditor::remove_second_view_of_resolved() {
  for (const Section& table : elf_.sections) {
    if (table.header.sh_type != kSecondViewRelocations) continue;
    const Section& target = target_of(table, elf_);
    for (std::uint64_t at = 0; at < table.contents.size(); at += entry_bytes(table)) {
      const std::uint64_t offset = entry_at(table, at).r_offset;
      if (offset < target.contents.size() && resolved_.contains(target.header.sh_offset + offset))
        removed_[&table].insert(at);
    }
  }
}

void CubinEditor::remove_relocations() {
  for (const auto& [table, offsets] : removed_) {
    std::uint64_t kept = 0;
    for (std::uint64_t at = 0; at < table->contents.size(); at += entry_bytes(*table)) {
      if (offsets.contains(at)) continue;
      write(*table, kept, table->contents.subspan(at, entry_bytes(*table)));
      kept += entry_bytes(*table);
    }
    header_of(*table).sh_size = kept;
  }
}

std::vector<std::byte> CubinEditor::finish() && {
  remove_second_view_of_resolved();
  remove_relocations();

  std::vector<std::byte> file;
  NewOffsets offsets;
  std::uint64_t copied = 0;
  for (auto& [offset, insertion] : insertions_) {
    insertion.resize(ipc::round_up(insertion.size(), kFileAlignment));
    ipc::append(file, Bytes(bytes_).subspan(copied, offset - copied));
    ipc::append(file, insertion);
    offsets.insert(offset, insertion.size());
    copied = offset;
  }
  ipc::append(file, Bytes(bytes_).subspan(copied));

  Elf64_Ehdr header = elf_.header;
  expect(header.e_phoff <= elf_.bytes.size());
  Bytes segments = elf_.bytes.subspan(header.e_phoff);
  expect(segments.size() >= header.e_phnum * sizeof(Elf64_Phdr));
  header.e_phoff = offsets.of(header.e_phoff);
  header.e_shoff = offsets.of(header.e_shoff);
  for (std::uint64_t i = 0; i < header.e_phnum; ++i) {
    auto segment = ipc::take<Elf64_Phdr>(segments);
    const std::uint64_t end = offsets.of(segment.p_offset + segment.p_filesz);
    segment.p_offset = offsets.of(segment.p_offset);
    segment.p_memsz += end - segment.p_offset - segment.p_filesz;
    segment.p_filesz = end - segment.p_offset;
    put(file, header.e_phoff + i * sizeof segment, segment);
  }
  for (std::uint64_t i = 0; i < headers_.size(); ++i) {
    headers_[i].sh_offset = offsets.of(headers_[i].sh_offset);
    put(file, header.e_shoff + i * sizeof(Elf64_Shdr), headers_[i]);
  }
  put(file, 0, header);
  file.emplace_back();
  return file;
}

}  // namespace ctxbroker::broker
