// Runs launches on the host, through the same plans and bodies as the GPU.
#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>
#include <string_view>

#include "kernels/catalog.hpp"
#include "kernels/collective.hpp"

namespace ctxbroker::kernels {
namespace {

template <class Parameters, auto kBody>
void run_grid(const GpuLaunch& launch) {
  if (launch.parameters.size() != sizeof(Parameters)) {
    throw std::invalid_argument("wrong size of parameters for kernel " + launch.kernel);
  }
  Parameters parameters;
  std::memcpy(&parameters, launch.parameters.data(), sizeof parameters);
  const std::uint64_t stride = std::uint64_t{launch.blocks_x} * launch.threads;
  for (std::uint32_t row = 0; row < launch.blocks_y; ++row) {
    for (std::uint64_t index = 0; index < stride; ++index) {
      kBody(view_of(parameters), Thread{index, stride, row, launch.blocks_y});
    }
  }
}

struct HostKernel {
  std::string_view name;
  void (*run)(const GpuLaunch&);
};

#define CTXBROKER_KERNEL(name, Parameters, body) HostKernel{#name, run_grid<Parameters, body>},
constexpr std::array kHostKernels{CTXBROKER_KERNELS};
#undef CTXBROKER_KERNEL

/// A grid of one thread walks memory in order, which suits a cache.
template <class Work>
void run_as_one_thread(const Work& work, std::uint64_t size) {
  if (size == 0) return;
  GpuLaunch launch = plan_for_gpu(work, 1);
  launch.blocks_x = launch.blocks_y = launch.threads = 1;
  emulate_on_host(launch);
}

}  // namespace

void emulate_on_host(const GpuLaunch& launch) {
  const auto* kernel = std::ranges::find(kHostKernels, launch.kernel, &HostKernel::name);
  if (kernel == kHostKernels.end()) throw std::invalid_argument("no kernel " + launch.kernel);
  kernel->run(launch);
}

void run_on_host(const Collective& collective) { run_as_one_thread(collective, collective.count); }

void run_on_host(const Fill& fill) { run_as_one_thread(fill, fill.count); }

void run_on_host(const BoxCopy& box) { run_as_one_thread(box, box.width * box.height * box.depth); }

}  // namespace ctxbroker::kernels
