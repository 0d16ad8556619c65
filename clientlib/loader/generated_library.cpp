#include "clientlib/loader/generated_library.hpp"

#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cstddef>
#include <utility>
#include <vector>

#include "clientlib/loader/elf_file.hpp"
#include "clientlib/loader/paths.hpp"
#include "ipc/base/fd.hpp"

namespace ctxbroker::loader {
namespace {

/// The hash function of the System V ABI.
Elf64_Word hash_of(std::string_view name) {
  Elf64_Word hash = 0;
  for (const unsigned char letter : name) {
    hash = (hash << 4) + letter;
    hash = (hash ^ ((hash >> 24) & 0xf0)) & 0x0fffffff;
  }
  return hash;
}

/// The file's first bytes.
struct Headers {
  Elf64_Ehdr file;
  std::array<Elf64_Phdr, 3> segments;
  std::array<Elf64_Dyn, 9> dynamic;
};

/// The symbol table, with its strings and its hash table.
struct Symbols {
  explicit Symbols(const Functions& functions) {
    const auto count = static_cast<Elf64_Word>(functions.size() + 1);
    // Every look-up of the process may pass through here, so most buckets are empty.
    const Elf64_Word buckets = 4 * count + 1;
    hash = {buckets, count};
    hash.resize(2 + buckets + count);
    for (const auto& [name, function] : functions) {
      const auto index = static_cast<Elf64_Word>(table.size());
      hash[2 + buckets + index] = std::exchange(hash[2 + hash_of(name) % buckets], index);
      table.push_back({.st_name = add_string(name),
                       .st_info = ELF64_ST_INFO(STB_GLOBAL, STT_FUNC),
                       .st_shndx = SHN_ABS,
                       .st_value = reinterpret_cast<Elf64_Addr>(function)});
    }
  }

  /// Returns the string's offset.
  Elf64_Word add_string(std::string_view text) {
    const auto offset = static_cast<Elf64_Word>(strings.size());
    strings.append(text).push_back('\0');
    return offset;
  }

  std::vector<Elf64_Sym> table{Elf64_Sym{}};
  std::vector<Elf64_Word> hash;
  std::string strings{'\0'};
};

/// Returns the offset of what it has appended.
template <class Elements>
Elf64_Off append(std::string& image, const Elements& elements) {
  const Elf64_Off offset = image.size();
  image.append(reinterpret_cast<const char*>(elements.data()),
               elements.size() * sizeof(elements[0]));
  return offset;
}

std::string make_image(std::string_view soname, std::string_view needed,
                       const Functions& functions) {
  Symbols symbols(functions);
  std::string image(sizeof(Headers), '\0');
  Headers headers{};
  headers.dynamic = {{{DT_SONAME, {symbols.add_string(soname)}},
                      {DT_NEEDED, {symbols.add_string(needed)}},
                      {DT_FLAGS_1, {DF_1_NODELETE}},
                      {DT_SYMENT, {sizeof(Elf64_Sym)}},
                      {DT_SYMTAB, {append(image, symbols.table)}},
                      {DT_HASH, {append(image, symbols.hash)}},
                      {DT_STRTAB, {append(image, symbols.strings)}},
                      {DT_STRSZ, {symbols.strings.size()}},
                      {DT_NULL, {0}}}};
  const auto segment = [](Elf64_Word type, Elf64_Off offset, Elf64_Xword size, Elf64_Xword align) {
    return Elf64_Phdr{type, PF_R | PF_W, offset, offset, offset, size, size, align};
  };
  // Without PT_GNU_STACK, the loader would make the stacks executable.
  headers.segments = {segment(PT_LOAD, 0, image.size(), getpagesize()),
                      segment(PT_DYNAMIC, offsetof(Headers, dynamic), sizeof headers.dynamic, 8),
                      segment(PT_GNU_STACK, 0, 0, 16)};
  static_assert(sizeof(void*) == 8 && std::endian::native == std::endian::little);
  headers.file = {
      .e_ident = {ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64, ELFDATA2LSB, EV_CURRENT},
      .e_type = ET_DYN,
      .e_machine = own_machine(),
      .e_version = EV_CURRENT,
      .e_phoff = offsetof(Headers, segments),
      .e_ehsize = sizeof(Elf64_Ehdr),
      .e_phentsize = sizeof(Elf64_Phdr),
      .e_phnum = headers.segments.size()};
  return image.replace(0, sizeof headers, reinterpret_cast<const char*>(&headers), sizeof headers);
}

/// A memfd, which the program may close at any time without knowing what it is.
struct MemoryFile {
  int fd = -1;
  FileId id;
};

/// Returns the descriptor, or -1.
int write_memory_file(std::string_view soname, std::string_view image) {
  const ipc::Fd first(memfd_create(("ctxbroker-" + std::string(soname)).c_str(), MFD_CLOEXEC));
  if (!first || write(first.get(), image.data(), image.size()) != std::ssize(image)) return -1;
  // A program that was started with a standard stream closed must find it closed.
  return fcntl(first.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
}

}  // namespace

std::optional<std::string> generate_library(std::string_view soname, std::string_view needed,
                                            const Functions& functions) {
  // A debugger would take /proc/self for its own, and getpid() may be of another namespace.
  const std::string pid = link_target("/proc/self");
  if (pid.empty()) return std::nullopt;
  const auto path_of = [&](int fd) { return "/proc/" + pid + "/fd/" + std::to_string(fd); };

  static auto& files = *new std::map<std::string, MemoryFile>;
  const std::string image = make_image(soname, needed, functions);
  MemoryFile& file = files[image];
  if (file.fd < 0 || file_id(path_of(file.fd)) != file.id) {
    const int fd = write_memory_file(soname, image);
    const std::optional<FileId> id = file_id(path_of(fd));
    if (!id) return std::nullopt;
    file = {fd, *id};
  }
  return path_of(file.fd);
}

}  // namespace ctxbroker::loader
