// Picks the code for a GPU out of a fatbin, and unpacks it. The bytes are a user's.
#pragma once

#include <optional>
#include <vector>

#include "ipc/base/bytes.hpp"

namespace ctxbroker::broker {

/// The most that one entry may unpack to.
inline constexpr std::size_t kMaxUnpackedBytes = std::size_t{1} << 30;

struct FatbinChoice {
  enum class Kind {
    kCubin,
    kPtx,      ///< No cubin fits, so the driver would compile.
    kUnknown,  ///< Nothing fits, or the reader cannot tell what the driver would do.
  };

  Kind kind = Kind::kUnknown;
  std::vector<std::byte> cubin;
};

/// What NVIDIA's driver would load from `fatbin` on a GPU of `compute_capability`, such as 90.
/// Throws kLimit if that unpacks to more than `most_bytes`. Any other flaw gives kUnknown.
[[nodiscard]] FatbinChoice choose_from_fatbin(ipc::Bytes fatbin, std::uint32_t compute_capability,
                                              std::size_t most_bytes = kMaxUnpackedBytes);

}  // namespace ctxbroker::broker
