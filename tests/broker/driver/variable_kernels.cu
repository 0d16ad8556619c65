// Variables of each kind that a VariableStorage must keep.
#include <cstdio>
#include <ctxbroker/kernel.hpp>

__device__ int counter = 5;
__device__ int zeros[1 << 19];
__device__ int* cursor = &zeros[3];
__device__ const char* word = "first";
__constant__ int* const volatile counter_address = &counter;

extern "C" __global__ void steps(int* results) {
  static int calls;
  results[0] = ++*counter_address;
  results[1] = ++calls;
  results[2] = cursor[-1];
  *cursor = counter;
  cursor = &zeros[cursor - zeros + 1];
  printf("%s\n", word);
  word = "later";
}
CTXBROKER_HOST_KERNEL(steps);

extern "C" __global__ void locates(int** address) { *address = &counter; }
CTXBROKER_HOST_KERNEL(locates);
