#include "broker/driver/host/loaded_library.hpp"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <mutex>

#include "ipc/segment.hpp"

namespace ctxbroker::broker::host {
namespace {

/// dlopen takes an equal path for the same library, and descriptor numbers are reused. So each
/// path spells a serial number in redundant separators.
std::string unique_path(const ipc::Fd& file) {
  static std::atomic<std::uint64_t> serial = 1;
  std::string path = "/proc/self/fd/";
  for (std::uint64_t bits = serial++; bits != 0; bits >>= 1) path += (bits & 1) != 0 ? "./" : "/";
  return path + std::to_string(file.get());
}

/// Orders the uses of addresses that the dynamic loader reuses. ThreadSanitizer sees neither the
/// loader's own lock nor its mappings.
std::mutex loader_mutex;

}  // namespace

LoadedLibrary::LoadedLibrary(Bytes image) {
  const std::lock_guard lock(loader_mutex);
  const ipc::Fd file = ipc::create_shared_memory("ctxbroker-module", image.size());
  std::memcpy(ipc::Segment(file, image.size()).data(), image.data(), image.size());
  library_ = dlopen(unique_path(file).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library_ == nullptr || dlinfo(library_, RTLD_DI_LINKMAP, static_cast<void*>(&map_)) != 0) {
    throw Failure(Code::kInvalidImage, "cannot load the host build: ", ipc::printable(dlerror()));
  }
}

LoadedLibrary::~LoadedLibrary() {
  const std::lock_guard lock(loader_mutex);
  dlclose(library_);
}

ipc::Placement LoadedLibrary::find(const std::string& name, int type) const {
  void* const address = dlsym(library_, name.c_str());
  Dl_info info{};
  void* symbol = nullptr;
  void* owner = nullptr;
  if (address == nullptr || dladdr1(address, &info, &symbol, RTLD_DL_SYMENT) == 0 ||
      dladdr1(address, &info, &owner, RTLD_DL_LINKMAP) == 0 || owner != map_ || symbol == nullptr) {
    return {};
  }
  const auto& entry = *static_cast<const Elf64_Sym*>(symbol);
  if (type != STT_NOTYPE && ELF64_ST_TYPE(entry.st_info) != type) return {};
  return {reinterpret_cast<Address>(address), entry.st_size};
}

std::uint64_t LoadedLibrary::dynamic_value(std::int64_t tag) const {
  for (const Elf64_Dyn* entry = map_->l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return 0;
}

// The loader adds the base to these addresses only if the dynamic section is writable.
template <class T>
const T* LoadedLibrary::dynamic_table(std::int64_t tag) const {
  const Address address = dynamic_value(tag);
  return reinterpret_cast<const T*>(address < base() ? address + base() : address);
}

std::vector<Elf64_Rela> LoadedLibrary::relocations() const {
  std::vector<Elf64_Rela> all;
  for (const auto& [table, size] : {std::pair(DT_RELA, DT_RELASZ), {DT_JMPREL, DT_PLTRELSZ}}) {
    std::copy_n(dynamic_table<Elf64_Rela>(table), dynamic_value(size) / sizeof(Elf64_Rela),
                std::back_inserter(all));
  }
  return all;
}

void LoadedLibrary::redirect(void* (*replacement)(std::string_view name)) {
  const auto page_bytes = static_cast<std::uint64_t>(getpagesize());
  for (const Elf64_Rela& relocation : relocations()) {
    const Elf64_Sym& symbol = dynamic_table<Elf64_Sym>(DT_SYMTAB)[ELF64_R_SYM(relocation.r_info)];
    void* const function = replacement(dynamic_table<char>(DT_STRTAB) + symbol.st_name);
    if (function == nullptr || symbol.st_shndx != SHN_UNDEF) continue;
    const Address place = base() + relocation.r_offset;
    // The loader may have made its table read-only.
    if (mprotect(reinterpret_cast<void*>(place - place % page_bytes), page_bytes,
                 PROT_READ | PROT_WRITE) != 0)
      throw Failure::system("redirect the host build's output");
    std::memcpy(reinterpret_cast<void*>(place), static_cast<const void*>(&function),
                sizeof function);
  }
}

}  // namespace ctxbroker::broker::host
