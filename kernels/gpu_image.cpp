// The embedded fatbins, and the names of the kernels.
#include "kernels/catalog.hpp"
#include "kernels/collective.hpp"
#include "kernels/output_records.hpp"

extern "C" const std::byte ctxbroker_kernels_fatbin_begin[];
extern "C" const std::byte ctxbroker_kernels_fatbin_end[];
extern "C" const std::byte ctxbroker_output_handlers_begin[];
extern "C" const std::byte ctxbroker_output_handlers_end[];

namespace ctxbroker::kernels {

std::span<const std::byte> gpu_image() {
  return {ctxbroker_kernels_fatbin_begin, ctxbroker_kernels_fatbin_end};
}

std::span<const std::byte> output_handlers_image() {
  return {ctxbroker_output_handlers_begin, ctxbroker_output_handlers_end};
}

std::vector<std::string> gpu_kernel_names() {
#define CTXBROKER_KERNEL(name, Parameters, body) #name,
  return {CTXBROKER_KERNELS};
#undef CTXBROKER_KERNEL
}

}  // namespace ctxbroker::kernels
