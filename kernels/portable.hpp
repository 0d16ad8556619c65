// What lets one kernel body compile for the GPU and for the host: its thread and its memory access.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define CTXBROKER_PORTABLE __device__ __forceinline__
// An array stays in registers only if every loop over it is unrolled.
#define CTXBROKER_UNROLL _Pragma("unroll")
#define CTXBROKER_NO_UNROLL _Pragma("unroll 1")
#else
#define CTXBROKER_PORTABLE inline
#define CTXBROKER_UNROLL
#define CTXBROKER_NO_UNROLL
#endif

namespace ctxbroker::kernels {

/// A thread's place in its grid. Rows are independent pieces of work, spread along y. The threads
/// along x share a row. No body synchronises, so the host may run the threads one after another.
struct Thread {
  std::uint64_t index;
  std::uint64_t stride;
  std::uint32_t row;
  std::uint32_t row_stride;
};

/// The widest load or store.
inline constexpr std::size_t kVectorBytes = 16;

/// `kBytes` (1, 2, 4, 8 or 16) of any type, held in as few registers as they fit.
template <std::size_t kBytes>
using Raw = std::conditional_t<
    kBytes == 1, std::uint8_t,
    std::conditional_t<kBytes == 2, std::uint16_t, std::array<std::uint32_t, kBytes / 4>>>;

/// Reads a `Value` of 1, 2, 4, 8 or 16 bytes in one access. `address` is a multiple of that size.
template <class Value>
CTXBROKER_PORTABLE Value load(std::uint64_t address);

/// Writes a `Value` in one access, under the same rules.
template <class Value>
CTXBROKER_PORTABLE void store(std::uint64_t address, const Value& value);

#ifdef __CUDACC__

template <class Value>
CTXBROKER_PORTABLE Value* global_pointer(std::uint64_t address) {
  return static_cast<Value*>(__cvta_global_to_generic(address));
}

template <class Value>
CTXBROKER_PORTABLE Value load(std::uint64_t address) {
  if constexpr (sizeof(Value) == kVectorBytes) {
    return std::bit_cast<Value>(*global_pointer<uint4>(address));
  } else {
    return *global_pointer<Value>(address);
  }
}

template <class Value>
CTXBROKER_PORTABLE void store(std::uint64_t address, const Value& value) {
  if constexpr (sizeof(Value) == kVectorBytes) {
    // nvcc may split a plain assignment.
    __stwb(global_pointer<uint4>(address), std::bit_cast<uint4>(value));
  } else {
    *global_pointer<Value>(address) = value;
  }
}

#else

/// Traps where the GPU would, so that a misaligned access cannot pass the tests on the host.
template <class Value>
void* aligned_pointer(std::uint64_t address) {
  if (address % sizeof(Value) != 0) __builtin_trap();
  return std::bit_cast<void*>(address);
}

template <class Value>
CTXBROKER_PORTABLE Value load(std::uint64_t address) {
  Value value;
  std::memcpy(&value, aligned_pointer<Value>(address), sizeof value);
  return value;
}

template <class Value>
CTXBROKER_PORTABLE void store(std::uint64_t address, const Value& value) {
  std::memcpy(aligned_pointer<Value>(address), &value, sizeof value);
}

#endif

}  // namespace ctxbroker::kernels
