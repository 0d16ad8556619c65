// Images and argument structures that both the tests and driver_trace use.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdlib>
#include <string_view>

#include "driver_kernels.hpp"

namespace ctxbroker::test {

/// The granularity of virtual memory, on every GPU so far and on the host driver.
inline constexpr std::size_t kPage = std::size_t{2} << 20;
inline constexpr CUmemLocation kDeviceZero{CU_MEM_LOCATION_TYPE_DEVICE, 0};
inline constexpr CUmemAccessDesc kReadWrite{kDeviceZero, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
inline constexpr CUmemAllocationProp kPhysical{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                               .location = kDeviceZero};
inline constexpr CUmemPoolProps kPool{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .location = kDeviceZero};

[[nodiscard]] inline bool on_gpu() {
  const char* const backend = std::getenv("CTXBROKER_BACKEND");
  return backend == nullptr || std::string_view(backend) != "host";
}

/// The build of driver_kernels.cu for the driver in use.
[[nodiscard]] inline std::span<const std::byte> image() {
  return on_gpu() ? driver_kernels().cuda : driver_kernels().host;
}

[[nodiscard]] inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}
[[nodiscard]] inline void* pointer_to(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);
}

/// A copy of `bytes` contiguous bytes within the device.
[[nodiscard]] inline CUDA_MEMCPY3D flat_copy(CUdeviceptr to, CUdeviceptr from, std::size_t bytes) {
  return {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
          .srcDevice = from,
          .dstMemoryType = CU_MEMORYTYPE_DEVICE,
          .dstDevice = to,
          .WidthInBytes = bytes,
          .Height = 1,
          .Depth = 1};
}

/// One block of `threads` threads.
[[nodiscard]] inline CUDA_KERNEL_NODE_PARAMS one_block(CUfunction function, unsigned threads,
                                                       void** arguments) {
  return {function, 1, 1, 1, threads, 1, 1, 0, arguments};
}

}  // namespace ctxbroker::test
