#include "broker/driver/elf_file.hpp"

namespace ctxbroker::broker {
namespace {

using ipc::Bytes;

void expect(bool holds) {
  if (!holds) throw ipc::Failure(ipc::Code::kInvalidImage, "the ELF file is corrupt");
}

bool has_part(Bytes whole, std::uint64_t offset, std::uint64_t size) {
  return offset <= whole.size() && size <= whole.size() - offset;
}

template <class T>
T read_at(Bytes whole, std::uint64_t offset) {
  expect(has_part(whole, offset, sizeof(T)));
  whole = whole.subspan(offset);
  return ipc::take<T>(whole);
}

std::string_view name_at(Bytes table, std::uint64_t offset) {
  expect(offset < table.size());
  const std::string_view rest = ipc::as_text(table).substr(offset, ElfFile::kMaxNameBytes);
  return rest.substr(0, rest.find('\0'));
}

}  // namespace

ElfFile::ElfFile(Bytes file) : bytes(file), header(read_at<Elf64_Ehdr>(file, 0)) {
  // A file with too many sections for these fields has 0 here, and fails.
  expect(ipc::as_text(file).starts_with(ELFMAG) && header.e_ident[EI_CLASS] == ELFCLASS64 &&
         header.e_shstrndx < header.e_shnum && header.e_shoff <= file.size());
  for (std::uint64_t i = 0; i < header.e_shnum; ++i) {
    const auto entry = read_at<Elf64_Shdr>(file, header.e_shoff + i * sizeof(Elf64_Shdr));
    const bool in_file =
        entry.sh_type != SHT_NOBITS && has_part(file, entry.sh_offset, entry.sh_size);
    sections.push_back(
        {{}, entry, in_file ? file.subspan(entry.sh_offset, entry.sh_size) : Bytes()});
  }
  for (Section& section : sections)
    section.name = name_at(sections[header.e_shstrndx].contents, section.header.sh_name);

  const auto table = std::ranges::find_if(
      sections, [](const Section& section) { return section.header.sh_type == SHT_SYMTAB; });
  expect(table != sections.end() && table->header.sh_link < sections.size() &&
         !table->contents.empty());
  for (std::size_t at = 0; at < table->contents.size(); at += sizeof(Elf64_Sym)) {
    const auto entry = read_at<Elf64_Sym>(table->contents, at);
    const bool defined = entry.st_shndx != SHN_UNDEF && entry.st_shndx < sections.size();
    symbols.push_back({name_at(sections[table->header.sh_link].contents, entry.st_name), entry,
                       defined ? &sections[entry.st_shndx] : nullptr});
  }
}

const ElfFile::Section* ElfFile::find_section(std::string_view name) const {
  const auto found = std::ranges::find(sections, name, &Section::name);
  return found == sections.end() ? nullptr : &*found;
}

bool ElfFile::is_in_proportion() const {
  std::size_t total = 0;
  for (const Symbol& symbol : symbols) total += symbol.name.size();
  for (const Section& section : sections) total += section.contents.size();
  return total <= 4 * bytes.size();
}

}  // namespace ctxbroker::broker
