// The way to NVIDIA's own driver, for the calls that need no context.
#pragma once

#include <bit>

#include "clientlib/core/base/nvidia.hpp"
#include "clientlib/cuda/base/common.hpp"

namespace ctxbroker::cuda {

/// The version of CUDA whose calls api_table.inc lists.
inline constexpr int kNewestKnownVersion = 13050;

/// NVIDIA's own function of this name.
template <class Function>
Function* nvidia_function(const char* name) {
  void* const function = core::nvidia_symbol(name);
  if (function == nullptr) refuse(name);
  return reinterpret_cast<Function*>(function);
}
#define CTXBROKER_NVIDIA(name)                                              \
  ([] {                                                                     \
    static auto* const function = nvidia_function<decltype(::name)>(#name); \
    return function;                                                        \
  }())

/// The id of the private table that every CUDA runtime asks for as it starts.
inline constexpr auto kRuntimeTable = std::bit_cast<CUuuid>(
    std::array<std::uint8_t, 16>{0x6b, 0xd5, 0xfb, 0x6c, 0x5b, 0xf4, 0xe7, 0x4a, 0x89, 0x87, 0xd9,
                                 0x39, 0x12, 0xfd, 0x9d, 0xf9});

/// The handle that NVIDIA's driver has for the device's primary context. Creates no context.
[[nodiscard]] CUcontext nvidia_primary_handle(CUdevice real);

}  // namespace ctxbroker::cuda
