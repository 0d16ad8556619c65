// The outer structure of compiled code: enough to find where an image ends.
#pragma once

#include <cstddef>

#include "ipc/base/bytes.hpp"

namespace ctxbroker::ipc {

inline constexpr std::size_t kMaxImageBytes = std::size_t{2} << 30;

/// What nvcc puts in a program to point at its fatbin.
struct FatbinWrapper {
  static constexpr std::uint32_t kMagic = 0x466243b1;
  std::uint32_t magic = kMagic;
  std::uint32_t version = 1;
  const void* fatbin = nullptr;
  const void* const* prelinked = nullptr;  ///< In version 2: more fatbins, up to a null pointer.
};

/// The start of a fatbin, and of each of its entries. A payload follows each header.
struct FatbinHeader {
  std::uint32_t magic;
  std::uint16_t version;
  std::uint16_t header_size;
  std::uint64_t payload_size;
};
struct FatbinEntry {
  std::uint16_t kind;
  std::uint16_t version;
  std::uint32_t header_size;
  std::uint64_t payload_size;
};

enum class ImageKind {
  kFatbin,
  kCubin,
  kHostLibrary,  ///< An ELF file for a CPU.
  kText,         ///< Anything else, taken for PTX.
};

struct ImageExtent {
  ImageKind kind;
  std::size_t size;  ///< Text ends before its first NUL.
};

/// Measures the image at `start`, reading only what its own headers say is there, and at most
/// `available` bytes. Throws kInvalidImage if it claims to be longer.
[[nodiscard]] ImageExtent measure_image(const void* start, std::size_t available = kMaxImageBytes);

}  // namespace ctxbroker::ipc
