#include "broker/driver/host/library_copy.hpp"

#include <sys/mman.h>
#include <unistd.h>

namespace ctxbroker::broker::host {
namespace {

using Section = ElfFile::Section;

constexpr std::uint64_t kPageBytes = 4096, kMaxBytes = std::uint64_t{1} << 40;
constexpr std::uint32_t kPackedRelocations = 19;  // SHT_RELR, which older headers lack.

void require(bool holds, const char* reason) {
  if (!holds) throw Failure(Code::kNotSupported, reason);
}

bool holds_variables(const Section& section) {
  return section.name == ".data" || section.name == ".bss" || section.name == ".tm_clone_table";
}

/// Whether the loader puts the address of something of another library in a variable. The one that
/// unwinding needs does not count, as nothing unwinds a kernel.
bool points_outside(const ElfFile& elf, std::uint64_t variables) {
  const Section* const table = elf.find_section(".rela.dyn");
  const Section* const symbols = elf.find_section(".dynsym");
  if (table == nullptr || symbols == nullptr) return false;
  const auto unwinder =
      std::ranges::find(elf.symbols, "DW.ref.__gxx_personality_v0", &ElfFile::Symbol::name);
  Bytes relocation_bytes = table->contents;
  Bytes symbol_bytes = symbols->contents;
  const std::vector<Elf64_Sym> entries = ipc::take_many<Elf64_Sym>(symbol_bytes);
  return std::ranges::any_of(
      ipc::take_many<Elf64_Rela>(relocation_bytes), [&](const Elf64_Rela& relocation) {
        const std::uint64_t index = ELF64_R_SYM(relocation.r_info);
        return relocation.r_offset >= variables && index != 0 &&
               (index >= entries.size() || entries[index].st_shndx == SHN_UNDEF) &&
               (unwinder == elf.symbols.end() || unwinder->entry.st_value != relocation.r_offset);
      });
}

}  // namespace

LibraryCopy::Layout::Layout(const ElfFile& elf) {
  constexpr const char* kUnusual = "its host build has an unusual layout";
  std::uint64_t end_of_others = 0;
  for (const Section& section : elf.sections) {
    const Elf64_Shdr& header = section.header;
    if ((header.sh_flags & (SHF_ALLOC | SHF_TLS)) != SHF_ALLOC || header.sh_size == 0) continue;
    require(header.sh_addr <= kMaxBytes && header.sh_size <= kMaxBytes &&
                header.sh_addralign <= kPageBytes && header.sh_type != kPackedRelocations &&
                header.sh_type != SHT_REL,
            kUnusual);
    parts.push_back({header.sh_addr, header.sh_size, (header.sh_flags & SHF_EXECINSTR) != 0});
    bytes = std::max(bytes, header.sh_addr + header.sh_size);
    if (holds_variables(section)) {
      variables = std::min(variables, header.sh_addr);
    } else {
      end_of_others = std::max(end_of_others, header.sh_addr + header.sh_size);
    }
  }
  require(end_of_others <= variables && variables < bytes, kUnusual);
}

std::uint64_t LibraryCopy::measure(const ElfFile& elf) {
  const Layout layout(elf);
  require(getpagesize() == kPageBytes, "the host driver moves code only with pages of 4 KiB");
  require(std::ranges::none_of(elf.symbols,
                               [](const ElfFile::Symbol& symbol) {
                                 return symbol.name.starts_with("_GLOBAL__sub_I_");
                               }),
          "its host build runs code to initialize its variables");
  require(!points_outside(elf, layout.variables),
          "a variable holds an address in another library, which would change");
  return ipc::round_up(layout.bytes, kPageBytes);
}

LibraryCopy::LibraryCopy(Bytes image, const LoadedLibrary& original, VariablePlace storage)
    : layout_(ElfFile(image)), original_(original), storage_(storage) {}

LibraryCopy::~LibraryCopy() {
  if (written_) std::ignore = protect_code(PROT_READ | PROT_WRITE);
}

bool LibraryCopy::protect_code(int protection) const {
  return std::ranges::all_of(layout_.parts, [&](const Part& part) {
    const std::uint64_t before = part.offset % kPageBytes;
    return !part.is_code ||
           mprotect(reinterpret_cast<void*>(storage_.address + part.offset - before),
                    before + part.size, protection) == 0;
  });
}

void LibraryCopy::write() {
  const std::uint64_t end = storage_.initialized ? layout_.variables : layout_.bytes;
  const Address base = original_.base();
  char* const copy = reinterpret_cast<char*>(storage_.address);
  for (const Part& part : layout_.parts) {
    if (part.offset >= end) continue;
    std::memcpy(copy + part.offset, reinterpret_cast<const void*>(base + part.offset), part.size);
    if (part.is_code) __builtin___clear_cache(copy + part.offset, copy + part.offset + part.size);
  }
  for (const Elf64_Rela& relocation : original_.relocations()) {
    Address value = 0;
    if (relocation.r_offset >= end || end - relocation.r_offset < sizeof value) continue;
    std::memcpy(&value, reinterpret_cast<const void*>(base + relocation.r_offset), sizeof value);
    if (value - base <= layout_.bytes) value = translate(value);
    std::memcpy(copy + relocation.r_offset, &value, sizeof value);
  }
  written_ = true;
  if (!protect_code(PROT_READ | PROT_EXEC))
    throw Failure::system("run a host build from device memory");
}

}  // namespace ctxbroker::broker::host
