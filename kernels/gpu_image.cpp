// The embedded fatbin and the names in it.
#include "kernels/catalog.hpp"
#include "kernels/collective.hpp"

extern "C" const std::byte ctxbroker_kernels_fatbin_begin[];
extern "C" const std::byte ctxbroker_kernels_fatbin_end[];

namespace ctxbroker::kernels {

std::span<const std::byte> gpu_image() {
  return {ctxbroker_kernels_fatbin_begin, ctxbroker_kernels_fatbin_end};
}

std::vector<std::string> gpu_kernel_names() {
#define CTXBROKER_KERNEL(name, Parameters, body) #name,
  return {CTXBROKER_KERNELS};
#undef CTXBROKER_KERNEL
}

}  // namespace ctxbroker::kernels
