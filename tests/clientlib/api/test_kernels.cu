#include <cassert>
#include <cstdio>
#include <ctxbroker/kernel.hpp>

#include "tests/support/kernel_time.cuh"

__device__ std::uint32_t counter = 100;
__constant__ std::uint32_t increment = 1;

extern "C" __global__ void count_up() { counter += increment; }
CTXBROKER_HOST_KERNEL(count_up);

// Two calls with different `add` do not commute, so the result shows their order.
extern "C" __global__ void triple_and_add(std::uint32_t* values, std::size_t count,
                                          std::uint32_t add) {
  const std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) values[i] = values[i] * 3 + add;
}
CTXBROKER_HOST_KERNEL(triple_and_add);

// A kernel cannot be killed, so this one ends by itself. flags[0] opens it; it sets flags[1] when
// it starts and flags[2] if it gives up.
extern "C" __global__ void gate(volatile std::uint32_t* flags) {
  const std::uint64_t deadline = nanoseconds() + 5'000'000'000;
  flags[1] = 1;
  while (flags[0] == 0 && nanoseconds() < deadline) rest();
  if (flags[0] == 0) flags[2] = 1;
}
CTXBROKER_HOST_KERNEL(gate);

extern "C" __global__ void dawdle(std::uint32_t milliseconds) {
  const std::uint64_t end = nanoseconds() + milliseconds * std::uint64_t{1'000'000};
  while (nanoseconds() < end) rest();
}
CTXBROKER_HOST_KERNEL(dawdle);

extern "C" __global__ void insist(std::uint32_t answer) { assert(answer == 42); }
CTXBROKER_HOST_KERNEL(insist);

extern "C" __global__ void chatter(std::uint32_t lines) {
  for (std::uint32_t line = 0; line < lines; ++line) printf("\x1b[2J%0100u\n", line);
}
CTXBROKER_HOST_KERNEL(chatter);

// Each thread adds 1 to its own cell, and the first reports the launch's six sizes.
extern "C" __global__ void worker_report(std::uint32_t* cells, std::uint32_t* sizes) {
  const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  atomicAdd(&cells[block * blockDim.x * blockDim.y * blockDim.z + thread], 1);
  if (block != 0 || thread != 0) return;
  const unsigned all[] = {gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z};
  for (int i = 0; i < 6; ++i) sizes[i] = all[i];
}
CTXBROKER_HOST_KERNEL(worker_report);

struct alignas(16) Table {
  float values[500];
};

// Every parameter but the first needs padding before it.
extern "C" __global__ void echo(std::int8_t a, double b, std::uint8_t c, std::int16_t d, Table e,
                                bool f, double* out) {
  out[0] = a;
  out[1] = b;
  out[2] = c;
  out[3] = d;
  out[4] = e.values[0];
  out[5] = e.values[499];
  out[6] = f;
}
CTXBROKER_HOST_KERNEL(echo);

#ifdef __CUDACC__
extern "C" __global__ void reverse_in_shared_memory(std::uint32_t* values, std::uint32_t count) {
  extern __shared__ std::uint32_t tile[];
  for (unsigned i = threadIdx.x; i < count; i += blockDim.x) tile[i] = values[i];
  __syncthreads();
  for (unsigned i = threadIdx.x; i < count; i += blockDim.x) values[i] = tile[count - 1 - i];
}
#endif
