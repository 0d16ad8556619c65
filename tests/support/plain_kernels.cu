// Kernels with no variable, so that all sessions share one copy of them.
#include <cstdio>
#include <ctxbroker/kernel.hpp>

#include "tests/support/kernel_time.cuh"

// Waits for words[0], but at most this long. It sets words[1] when it starts, and words[2] to what
// it saw last.
extern "C" __global__ void await_word(volatile std::uint32_t* words, std::uint32_t milliseconds) {
  const std::uint64_t deadline = nanoseconds() + milliseconds * std::uint64_t{1'000'000};
  words[1] = 1;
  while (words[0] == 0 && nanoseconds() < deadline) rest();
  words[2] = words[0];
}
CTXBROKER_HOST_KERNEL(await_word);

extern "C" __global__ void set_word(std::uint32_t* word, std::uint32_t value) { *word = value; }
CTXBROKER_HOST_KERNEL(set_word);

extern "C" __global__ void count_slowly(std::uint32_t* word, std::uint32_t milliseconds) {
  const std::uint64_t end = nanoseconds() + milliseconds * std::uint64_t{1'000'000};
  while (nanoseconds() < end) rest();
  ++*word;
}
CTXBROKER_HOST_KERNEL(count_slowly);

#ifdef __CUDACC__
// The first launch of each of these makes the context grow.
extern "C" __global__ void use_stack(std::uint32_t* word, std::uint32_t index) {
  volatile std::uint32_t locals[600];
  for (std::uint32_t i = 0; i < 600; ++i) locals[i] = i;
  *word = locals[index];
}

extern "C" __global__ void use_heap(std::uint32_t* word, std::uint32_t value) {
  auto* const block = static_cast<volatile std::uint32_t*>(malloc(4));
  *block = value;
  *word = *block;
  free(const_cast<std::uint32_t*>(block));
}

extern "C" __global__ void use_output(std::uint32_t* word, std::uint32_t value) {
  if (value == 0) printf("no value\n");
  *word = value;
}
#endif
