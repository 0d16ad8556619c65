#include <ctxbroker/kernel.hpp>

/// values[i] = i. One thread for each value.
extern "C" __global__ void count_up(unsigned* values, unsigned count) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) values[i] = i;
}
CTXBROKER_HOST_KERNEL(count_up);

extern "C" __global__ void do_nothing(unsigned* /*values*/, unsigned /*count*/) {}
CTXBROKER_HOST_KERNEL(do_nothing);
