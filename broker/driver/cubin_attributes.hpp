// The lists of attributes that a cubin has for each function. The bytes are a user's.
#pragma once

#include "broker/driver/elf_file.hpp"

namespace ctxbroker::broker {

/// With a function's name, the name of the section that has its attributes.
inline constexpr std::string_view kAttributesOf = ".nv.info.";

struct CubinAttribute {
  enum class Id : std::uint8_t {
    kParameterBank = 0x0a,
    kExternalSymbols = 0x0f,
    kFrameBytes = 0x11,
    kStackBytes = 0x12,  ///< Of a kernel, with all that it calls.
    kParameter = 0x17,
    kParameterBytes = 0x19,
    kRegisters = 0x2f,
    kLargeParameter = 0x45,
  };
  enum class Format : std::uint8_t { kValue = 3, kPayload = 4 };
  struct Header {
    Format format;
    Id id;
    std::uint16_t value;  ///< With kPayload, the size of what follows.
  };

  /// The payload of an attribute in the cubin's own list, .nv.info.
  struct OfFunction {
    std::uint32_t symbol, value;
  };

  Header header;
  std::uint64_t offset;  ///< Of the header, within the section.
  ipc::Bytes payload;
};

// These throw a Failure if the list is cut short.

[[nodiscard]] std::vector<CubinAttribute> attributes_in(const ElfFile::Section& section);
/// The undefined symbols that the function with these attributes uses.
[[nodiscard]] std::vector<std::string_view> external_symbols(const ElfFile::Section& attributes,
                                                             const ElfFile& elf);

[[nodiscard]] bool is_kernel(const ElfFile::Symbol& symbol);
/// Whether the cubin's kernels may launch kernels.
[[nodiscard]] bool launches_from_device(const ElfFile& elf);

}  // namespace ctxbroker::broker
