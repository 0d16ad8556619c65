#include <ctxbroker/kernel.hpp>

extern "C" __global__ void saxpy_kernel(float a, const float* x, float* y, std::size_t n) {
  const std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}
CTXBROKER_HOST_KERNEL(saxpy_kernel);
