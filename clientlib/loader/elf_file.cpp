#include "clientlib/loader/elf_file.hpp"

#include <algorithm>
#include <cstring>

// The linker defines this name for the header of the file that it writes.
extern "C" [[gnu::visibility("hidden")]] const Elf64_Ehdr __ehdr_start;

namespace ctxbroker::loader {

Elf64_Half own_machine() { return __ehdr_start.e_machine; }

ElfFile::ElfFile(const std::string& path) : file_(path) {
  const auto header = file_.read<Elf64_Ehdr>(0);
  if (!header || std::memcmp(header->e_ident, ELFMAG, SELFMAG) != 0 ||
      header->e_ident[EI_CLASS] != ELFCLASS64 || header->e_machine != own_machine()) {
    return;
  }
  if (!file_.read<Elf64_Phdr>(header->e_phoff, header->e_phnum - 1)) return;
  for (Elf64_Half index = 0; index < header->e_phnum; ++index) {
    segments_.push_back(*file_.read<Elf64_Phdr>(header->e_phoff, index));
  }
}

std::vector<std::string_view> ElfFile::exports(unsigned char type) const {
  const auto symbols = table(DT_SYMTAB);
  const auto strings = table(DT_STRTAB);
  if (!symbols || !strings) return {};
  std::vector<std::string_view> names;
  const std::uint64_t count = symbol_count();
  for (std::uint64_t index = 0; index < count; ++index) {
    const auto symbol = file_.read<Elf64_Sym>(*symbols, index);
    if (!symbol) break;
    if (symbol->st_shndx == SHN_UNDEF || ELF64_ST_BIND(symbol->st_info) == STB_LOCAL ||
        ELF64_ST_TYPE(symbol->st_info) != type) {
      continue;
    }
    if (const auto name = file_.text(*strings + symbol->st_name); !name.empty()) {
      names.push_back(name);
    }
  }
  return names;
}

std::optional<Elf64_Phdr> ElfFile::segment(Elf64_Word type) const {
  const auto found = std::ranges::find(segments_, type, &Elf64_Phdr::p_type);
  return found != segments_.end() ? std::optional(*found) : std::nullopt;
}

std::optional<Elf64_Xword> ElfFile::dynamic_value(Elf64_Sxword tag) const {
  const auto dynamic = segment(PT_DYNAMIC);
  for (std::uint64_t index = 0; dynamic; ++index) {
    const auto entry = file_.read<Elf64_Dyn>(dynamic->p_offset, index);
    if (!entry || entry->d_tag == DT_NULL) break;
    if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return std::nullopt;
}

std::optional<Elf64_Off> ElfFile::table(Elf64_Sxword tag) const {
  const auto address = dynamic_value(tag);
  if (!address) return std::nullopt;
  for (const Elf64_Phdr& each : segments_) {
    if (each.p_type == PT_LOAD && *address - each.p_vaddr < each.p_filesz) {
      return each.p_offset + (*address - each.p_vaddr);
    }
  }
  return std::nullopt;
}

// Section headers are optional, so only the hash tables say how many symbols there are.
std::uint64_t ElfFile::symbol_count() const {
  if (const auto hash = table(DT_HASH)) return file_.read<Elf64_Word>(*hash, 1).value_or(0);

  struct GnuHash {
    Elf64_Word buckets, first_symbol, filter_words, filter_shift;
  };
  const auto start = table(DT_GNU_HASH);
  const auto hash = start ? file_.read<GnuHash>(*start) : std::nullopt;
  if (!hash) return 0;
  const Elf64_Off buckets = *start + sizeof(GnuHash) + hash->filter_words * sizeof(Elf64_Xword);
  std::uint64_t last = 0;
  for (Elf64_Word index = 0; index < hash->buckets; ++index) {
    const auto chain_start = file_.read<Elf64_Word>(buckets, index);
    if (!chain_start) return 0;
    last = std::max<std::uint64_t>(last, *chain_start);
  }
  if (last < hash->first_symbol) return 0;
  // The chains follow the buckets, and an odd word ends each.
  const Elf64_Off chains = buckets + hash->buckets * sizeof(Elf64_Word);
  while (file_.read<Elf64_Word>(chains, last - hash->first_symbol).value_or(1) % 2 == 0) ++last;
  return last + 1;
}

}  // namespace ctxbroker::loader
