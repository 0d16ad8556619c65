#include "broker/driver/cubin_attributes.hpp"

namespace ctxbroker::broker {

std::vector<CubinAttribute> attributes_in(const ElfFile::Section& section) {
  std::vector<CubinAttribute> attributes;
  for (ipc::Bytes rest = section.contents; !rest.empty();) {
    const std::uint64_t offset = section.contents.size() - rest.size();
    const auto header = ipc::take<CubinAttribute::Header>(rest);
    const bool has_payload = header.format == CubinAttribute::Format::kPayload;
    attributes.push_back({header, offset, ipc::take_bytes(rest, has_payload ? header.value : 0)});
  }
  return attributes;
}

std::vector<std::string_view> external_symbols(const ElfFile::Section& attributes,
                                               const ElfFile& elf) {
  std::vector<std::string_view> names;
  for (CubinAttribute attribute : attributes_in(attributes)) {
    if (attribute.header.id != CubinAttribute::Id::kExternalSymbols) continue;
    for (const std::uint32_t index : ipc::take_many<std::uint32_t>(attribute.payload)) {
      if (index < elf.symbols.size()) names.push_back(elf.symbols[index].name);
    }
  }
  return names;
}

bool is_kernel(const ElfFile::Symbol& symbol) {
  constexpr std::uint8_t kIsKernel = 0x10;
  return ELF64_ST_TYPE(symbol.entry.st_info) == STT_FUNC &&
         (symbol.entry.st_other & kIsKernel) != 0;
}

bool launches_from_device(const ElfFile& elf) {
  return std::ranges::any_of(elf.symbols, [](const ElfFile::Symbol& symbol) {
    return !is_kernel(symbol) && ELF64_ST_TYPE(symbol.entry.st_info) == STT_FUNC &&
           (symbol.name.starts_with("cudaLaunchDevice") ||
            symbol.name.starts_with("__cudaCDP2LaunchDevice") || symbol.name == "cudaGraphLaunch");
  });
}

}  // namespace ctxbroker::broker
