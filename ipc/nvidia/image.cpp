#include "ipc/nvidia/image.hpp"

#include <elf.h>

namespace ctxbroker::ipc {
namespace {

/// Reads an image, and notes how far it reaches.
class Extent {
 public:
  Extent(const void* start, std::size_t available)
      : start_(static_cast<const char*>(start)), available_(available) {}

  [[nodiscard]] bool starts_with(std::string_view magic) const {
    return available_ >= magic.size() && std::strncmp(start_, magic.data(), magic.size()) == 0;
  }

  void include(std::uint64_t offset, std::uint64_t size) {
    if (offset > available_ || size > available_ - offset) {
      throw Failure(Code::kInvalidImage, "the code image is cut short or corrupt; build it again");
    }
    end_ = std::max(end_, offset + size);
  }

  template <class T>
  [[nodiscard]] T read(std::uint64_t offset) {
    include(offset, sizeof(T));
    T value;
    std::memcpy(&value, start_ + offset, sizeof value);
    return value;
  }

  [[nodiscard]] std::size_t end() const { return end_; }

 private:
  const char* start_;
  std::size_t available_;
  std::size_t end_ = 0;
};

ImageExtent measure_fatbin(Extent image) {
  const auto header = image.read<FatbinHeader>(0);
  image.include(header.header_size, header.payload_size);
  const std::size_t end = image.end();
  for (std::uint64_t at = header.header_size; at + sizeof(FatbinEntry) <= end;) {
    const auto entry = image.read<FatbinEntry>(at);
    if (entry.header_size < sizeof entry) break;
    image.include(at + entry.header_size, entry.payload_size);
    at += entry.header_size + entry.payload_size;
  }
  return {ImageKind::kFatbin, image.end()};
}

ImageExtent measure_elf(Extent image) {
  const auto header = image.read<Elf64_Ehdr>(0);
  image.include(header.e_phoff, header.e_phnum * sizeof(Elf64_Phdr));
  for (std::uint64_t i = 0; i < header.e_phnum; ++i) {
    const auto segment = image.read<Elf64_Phdr>(header.e_phoff + i * sizeof(Elf64_Phdr));
    image.include(segment.p_offset, segment.p_filesz);
  }
  // A count too large for the header stands in the first section.
  const std::uint64_t sections = header.e_shnum != 0 || header.e_shoff == 0
                                     ? header.e_shnum
                                     : image.read<Elf64_Shdr>(header.e_shoff).sh_size;
  for (std::uint64_t i = 0; i < sections; ++i) {
    const auto section = image.read<Elf64_Shdr>(header.e_shoff + i * sizeof(Elf64_Shdr));
    // Relocatable cubins have types of their own for global, local and shared memory.
    const std::uint32_t own = section.sh_type - SHT_LOPROC;
    const bool no_bits = section.sh_type == SHT_NOBITS ||
                         (header.e_machine == EM_CUDA && (own == 7 || own == 9 || own == 10));
    if (i > 0 && !no_bits) image.include(section.sh_offset, section.sh_size);
  }
  return {header.e_machine == EM_CUDA ? ImageKind::kCubin : ImageKind::kHostLibrary, image.end()};
}

}  // namespace

ImageExtent measure_image(const void* start, std::size_t available) {
  if (available == 0) throw Failure(Code::kInvalidImage, "the code image is empty");
  const Extent image(start, available);
  if (image.starts_with("\x50\xed\x55\xba")) return measure_fatbin(image);
  if (image.starts_with(ELFMAG)) return measure_elf(image);
  return {ImageKind::kText, strnlen(static_cast<const char*>(start), available)};
}

}  // namespace ctxbroker::ipc
