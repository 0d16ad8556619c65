// Include this in a .cu file whose kernels should also run on the host driver, and follow each
// kernel with CTXBROKER_HOST_KERNEL(name). Under nvcc it adds nothing.
//
// On the host a kernel's threads run one after another. So it may use threadIdx, blockIdx,
// blockDim, gridDim, atomicAdd, cudaGraphSetConditional, assert, printf, <cmath> and `__device__`
// functions and variables, but no shared memory, __syncthreads() or warp functions.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__

#define CTXBROKER_HOST_KERNEL(name) static_assert(true)

#else

#include <array>
#include <atomic>
#include <cstring>
#include <type_traits>
#include <utility>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's names.
#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
};
static thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return std::atomic_ref<T>(*address).fetch_add(value, std::memory_order_relaxed);
}

using cudaGraphConditionalHandle = unsigned long long;
extern "C" {
// The host driver fills this in when it loads the kernels.
// NOLINTNEXTLINE(misc-definitions-in-headers)
[[gnu::weak]] void (*ctxbroker_set_condition)(cudaGraphConditionalHandle, unsigned) = nullptr;
}
[[maybe_unused]] static void cudaGraphSetConditional(cudaGraphConditionalHandle handle,
                                                     unsigned value) {
  ctxbroker_set_condition(handle, value);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace ctxbroker::detail {

/// The offset and size of each parameter, packed as CUDA packs them, after their count.
template <class... Parameters>
constexpr auto host_layout(void (* /*kernel*/)(Parameters...)) {
  std::array<std::uint32_t, 1 + 2 * sizeof...(Parameters)> layout{sizeof...(Parameters)};
  std::uint32_t end = 0;
  std::size_t next = 1;
  [[maybe_unused]] const auto add = [&](std::uint32_t size, std::uint32_t alignment) {
    layout[next++] = end = (end + alignment - 1) / alignment * alignment;
    layout[next++] = size;
    end += size;
  };
  (add(sizeof(Parameters), alignof(Parameters)), ...);  // NOLINT(bugprone-sizeof-expression)
  return layout;
}

template <class T>
T read_parameter(const std::byte* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));  // NOLINT(bugprone-sizeof-expression)
  return value;
}

template <class Body>
static void for_each_index(dim3 extent, dim3& index, const Body& body) {
  for (unsigned z = 0; z < extent.z; ++z) {
    for (unsigned y = 0; y < extent.y; ++y) {
      for (unsigned x = 0; x < extent.x; ++x) {
        index = {x, y, z};
        body();
      }
    }
  }
}

template <auto Kernel, class... Parameters>
static void run_on_host(void (* /*kernel*/)(Parameters...), const unsigned* sizes,
                        [[maybe_unused]] const std::byte* parameters) {
  gridDim = {sizes[0], sizes[1], sizes[2]};
  blockDim = {sizes[3], sizes[4], sizes[5]};
  const auto run = [](const Parameters&... values) {
    for_each_index(gridDim, blockIdx,
                   [&] { for_each_index(blockDim, threadIdx, [&] { Kernel(values...); }); });
  };
  [&]<std::size_t... I>(std::index_sequence<I...>) {
    run(read_parameter<Parameters>(parameters + host_layout(Kernel)[1 + 2 * I])...);
  }
  (std::index_sequence_for<Parameters...>());
}

}  // namespace ctxbroker::detail

// The host driver looks these symbols up by name. The indices are for the line of a failed assert.
#define CTXBROKER_HOST_KERNEL(name)                                                      \
  extern "C" void ctxbroker_run_##name(const unsigned* sizes, const std::byte* values) { \
    ctxbroker::detail::run_on_host<name>(name, sizes, values);                           \
  }                                                                                      \
  extern "C" void ctxbroker_indices_##name(const void** block, const void** thread) {    \
    *block = &blockIdx;                                                                  \
    *thread = &threadIdx;                                                                \
  }                                                                                      \
  extern "C" constexpr auto ctxbroker_layout_##name = ctxbroker::detail::host_layout(name)

#endif
