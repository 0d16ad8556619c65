// What the broker puts in the place of __assertfail and vprintf.
//
// A handler runs with its caller's registers, stack and constant banks. So it may use only the 24
// registers that every caller has, and no variable, table or call of its own.
#include "kernels/output_records.hpp"

namespace ctxbroker::kernels {
namespace {

constexpr std::uint32_t kMaxParameterBytes = 32 << 10;

template <class T>
__device__ __forceinline__ volatile T& uncached(T& value) {
  return value;
}

/// Eight bytes of the calling kernel's parameters.
__device__ __forceinline__ std::uint64_t parameter_at(std::uint32_t offset) {
  std::uint64_t value;
  asm volatile("ld.param::entry.u64 %0, [%1];" : "=l"(value) : "l"(std::uint64_t{offset}));
  return value;
}

/// The offset of the caller's OutputTag.
__device__ __forceinline__ std::uint32_t find_tag() {
  std::uint32_t offset = 0;
  CTXBROKER_NO_UNROLL
  for (; parameter_at(offset) != (OutputTag::kMark ^ offset); offset += 8) {
    if (offset >= kMaxParameterBytes) __trap();
  }
  return offset;
}

__device__ __forceinline__ AssertArea* area_of(std::uint32_t tag) {
  return reinterpret_cast<AssertArea*>(parameter_at(tag + offsetof(OutputTag, asserts)));
}

__device__ __forceinline__ OutputCounters& counters_of(std::uint32_t tag) {
  return *reinterpret_cast<OutputCounters*>(
      parameter_at(tag + offsetof(OutputTag, assert_counters)));
}

__device__ __forceinline__ std::uint32_t launch_of(std::uint32_t tag) {
  return static_cast<std::uint32_t>(parameter_at(tag + offsetof(OutputTag, launch)));
}

__device__ __forceinline__ PrintRing* ring_of(std::uint32_t tag) {
  return reinterpret_cast<PrintRing*>(parameter_at(tag + offsetof(OutputTag, prints)));
}

template <std::size_t N>
__device__ __forceinline__ void copy_string(char (&to)[N], const char* from) {
  std::uint32_t length = 0;
  CTXBROKER_NO_UNROLL
  for (; from != nullptr && length < N - 1 && from[length] != '\0'; ++length)
    to[length] = from[length];
  to[length] = '\0';
}

/// Whether a thread of this grid stays already and no line is left. It spares most of a million
/// threads a read of pinned memory. A thread stays only after it has brought the count up to date.
__device__ __forceinline__ bool has_nothing_to_add(OutputCounters& counters, std::uint32_t launch) {
  CTXBROKER_NO_UNROLL
  for (std::uint32_t& place : counters.failing_grids) {
    const std::uint32_t owner = uncached(place);
    if (owner == launch)
      return static_cast<std::uint32_t>(uncached(counters.assert_lines)) >= kMaxAssertLines;
    if (owner == 0) break;
  }
  return false;
}

/// The index of a line for this thread, if it is below kMaxAssertLines.
__device__ __forceinline__ std::uint32_t take_line(OutputCounters& counters, std::uint32_t phase) {
  const unsigned long long first = static_cast<unsigned long long>(phase) << 32;
  if (uncached(counters.assert_lines) >= first + kMaxAssertLines) return kMaxAssertLines;
  atomicMax(&counters.assert_lines, first);
  return static_cast<std::uint32_t>(atomicAdd(&counters.assert_lines, 1));
}

/// Holds the grid, and so its stream, until the phase ends.
__device__ __forceinline__ void report_and_stay(std::uint32_t tag, std::uint32_t phase) {
  AssertArea& area = *area_of(tag);
  const auto begun = static_cast<std::uint32_t>(uncached(counters_of(tag).assert_lines));
  CTXBROKER_NO_UNROLL
  for (std::uint32_t i = 0; i < min(begun, kMaxAssertLines); ++i) {
    while (uncached(area.lines[i].complete) == 0 && uncached(area.phase) == phase)
      __nanosleep(2'000);
  }
  __threadfence_system();
  uncached(area.failed) = 1;
  while (uncached(area.phase) == phase) __nanosleep(50'000);
}

/// Returns at once unless this is the first failing thread of its grid.
__device__ __forceinline__ void stay_if_first(std::uint32_t tag, std::uint32_t phase) {
  const std::uint32_t launch = launch_of(tag);
  std::uint32_t* place = counters_of(tag).failing_grids;
  std::uint32_t left = kMaxFailingGrids;
  CTXBROKER_NO_UNROLL
  for (; left > 0; --left, ++place) {
    std::uint32_t owner = uncached(*place);
    if (owner == 0) owner = atomicCAS(place, 0, launch);
    if (owner == launch) return;
    if (owner == 0) break;
  }
  report_and_stay(tag, phase);
  if (left > 0) uncached(*place) = 0;
}

/// Counts the bytes against the ring's room, unless they do not fit.
__device__ __forceinline__ bool admit(PrintRing& ring, std::uint32_t size) {
  unsigned long long* const admitted = &ring.counters->admitted_bytes;
  const unsigned long long end = atomicAdd(admitted, size) + size;
  if (end <= uncached(ring.consumed_bytes) + kPrintRingBytes) return true;
  atomicAdd(admitted, -static_cast<unsigned long long>(size));
  uncached(ring.dropped) = 1;
  return false;
}

}  // namespace

extern "C" __device__ __noinline__ void ctxbroker_on_assert(const char* text, const char* file,
                                                            unsigned line, const char* function,
                                                            std::size_t /*character_bytes*/) {
  const std::uint32_t tag = find_tag();
  if (area_of(tag) == nullptr) __trap();
  if (has_nothing_to_add(counters_of(tag), launch_of(tag))) asm volatile("exit;");
  const std::uint32_t phase = uncached(area_of(tag)->phase);
  if (phase % 2 == 0) {
    if (const std::uint32_t index = take_line(counters_of(tag), phase); index < kMaxAssertLines) {
      AssertLine& record = area_of(tag)->lines[index];
      record.line = line;
      record.block[0] = blockIdx.x, record.block[1] = blockIdx.y, record.block[2] = blockIdx.z;
      record.thread[0] = threadIdx.x, record.thread[1] = threadIdx.y;
      record.thread[2] = threadIdx.z;
      copy_string(record.file, file);
      copy_string(record.text, text);
      copy_string(record.function, function);
      __threadfence_system();
      uncached(record.complete) = 1;
    }
    stay_if_first(tag, phase);
  }
  asm volatile("exit;");
}

/// Returns the number of arguments, or -1 for a null format, as CUDA's does.
extern "C" __device__ __noinline__ int ctxbroker_on_print(const char* format,
                                                          const char* arguments) {
  if (format == nullptr) return -1;
  std::uint32_t size = sizeof size;
  const int taken = encode_print(format, arguments, [&](char) { ++size; });
  size = (size + 3) & ~3U;
  PrintRing* ring = ring_of(find_tag());
  if (ring == nullptr || !admit(*ring, size)) return taken;

  const auto start = static_cast<std::uint32_t>(atomicAdd(&ring->counters->placed_bytes, size));
  std::uint32_t next = start + sizeof size;
  const std::uint32_t end = start + size;
  // Another thread may have made a string longer since it was measured.
  const int written = encode_print(format, arguments, [&](char byte) {
    if (next != end) ring->bytes[next++ % kPrintRingBytes] = byte;
  });
  atomicAdd(&ring->finished_bytes, end - start);
  __threadfence_system();
  uncached(*reinterpret_cast<std::uint32_t*>(&ring->bytes[start % kPrintRingBytes])) = end - start;
  return written;
}

extern "C" __global__ void ctxbroker_locate_handlers(void** addresses) {
  addresses[0] = reinterpret_cast<void*>(ctxbroker_on_assert);
  addresses[1] = reinterpret_cast<void*>(ctxbroker_on_print);
}

}  // namespace ctxbroker::kernels
