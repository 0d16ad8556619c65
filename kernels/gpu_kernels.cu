// The GPU's entry points.
#include "kernels/catalog.hpp"

namespace ctxbroker::kernels {

CTXBROKER_PORTABLE Thread this_thread() {
  return {std::uint64_t{blockIdx.x} * blockDim.x + threadIdx.x,
          std::uint64_t{gridDim.x} * blockDim.x, blockIdx.y, gridDim.y};
}

// __grid_constant__ lets a body index its parameters where they are, not in a copy on the stack.
// Asking for only one resident block stops ptxas from spilling registers to fit more.
#define CTXBROKER_KERNEL(name, Parameters, body)                    \
  extern "C" __global__ void __launch_bounds__(kThreadsPerBlock, 1) \
      name(const __grid_constant__ Parameters parameters) {         \
    body(view_of(parameters), this_thread());                       \
  }
CTXBROKER_KERNELS

}  // namespace ctxbroker::kernels
