// Kernels that print and assert. They have no variable, so sessions share them.
#include <cassert>
#include <cstdio>
#include <ctxbroker/kernel.hpp>

__device__ __forceinline__ unsigned thread_number() {
  return blockIdx.x * blockDim.x + threadIdx.x;
}

// The test knows the line of this assert.
extern "C" __global__ void fails(unsigned first, unsigned last) {
  const unsigned i = thread_number();
  assert(i < first || i > last);
#ifdef __CUDACC__
  __syncthreads();
#endif
}
CTXBROKER_HOST_KERNEL(fails);

extern "C" __global__ void stores(int* to, int value) { *to = value; }
CTXBROKER_HOST_KERNEL(stores);

extern "C" __global__ void says(int number) { printf("number %d\n", number); }
CTXBROKER_HOST_KERNEL(says);

extern "C" __global__ void greets() {
  printf("hello\n");
  printf("!");
}
CTXBROKER_HOST_KERNEL(greets);

extern "C" __global__ void floods(int times) {
  for (int i = 0; i < times; ++i)
    printf("thread %u says %d, in a line that is about as long as those of users\n",
           thread_number(), i);
}
CTXBROKER_HOST_KERNEL(floods);

extern "C" __global__ void formats(const char* text, int* results) {
  results[0] = printf("%s|%8s|%-6.2s|%*d|%.*f|%c|%%\n", text, "ab", text, -4, 7, 2, 3.14159, 'x');
  results[1] = printf("%hd %lld %lu %#x %+05i %p %e %g\n", static_cast<short>(-3), -(1LL << 40),
                      1UL << 63, 255, 42, reinterpret_cast<void*>(0x1234), 1.5, 0.25F);
}
CTXBROKER_HOST_KERNEL(formats);

/// The threads of a warp print at different times, and each has values that must survive the calls.
extern "C" __global__ void keeps_values(unsigned* values) {
  const unsigned i = thread_number();
  unsigned kept[8];
  for (unsigned k = 0; k < 8; ++k) kept[k] = values[8 * i + k];
  for (unsigned round = 0; round < i % 5; ++round) {
    printf("%u %s\n", i, i % 2 == 0 ? "even" : "odd");
    for (unsigned k = 0; k < 8; ++k) kept[k] = kept[k] * 3 + k;
  }
  for (unsigned k = 0; k < 8; ++k) values[8 * i + k] = kept[k];
}
CTXBROKER_HOST_KERNEL(keeps_values);

/// Its own frame takes all of the stack that it asks for.
extern "C" __global__ void deep(int step) {
  volatile int frame[1022];
  for (int i = 0; i < 1022; ++i) frame[i] = i * step;
  printf("%d", frame[step]);
  int sum = 0;
  for (int i = 0; i < 1022; ++i) sum += frame[i];
  printf(" %d\n", sum);
  assert(step != 2);
}
CTXBROKER_HOST_KERNEL(deep);

struct alignas(16) Block {
  char bytes[4032];
};
extern "C" __global__ void takes_much(char first, Block block) {
  printf("%d %d\n", first, block.bytes[4031]);
}
CTXBROKER_HOST_KERNEL(takes_much);
