#include "tools/bench/own_context.hpp"

#include <cuda.h>
#include <dlfcn.h>

#include <array>
#include <ctxbroker/session.hpp>
#include <ctxbroker/stream.hpp>
#include <stdexcept>

namespace ctxbroker::bench {

Gpu find_gpu(const std::string& wanted) {
  const std::vector<std::string> gpus = list_gpus();
  const bool is_index = wanted.find_first_not_of("0123456789") == std::string::npos;
  const std::string index = wanted.empty() ? "0" : wanted;
  std::vector<int> matches;
  for (int i = 0; i < static_cast<int>(gpus.size()); ++i) {
    if (is_index ? index == std::to_string(i) : gpus[i].starts_with(wanted)) matches.push_back(i);
  }
  if (matches.size() != 1) {
    throw std::runtime_error("'" + wanted + "' does not name one GPU; give --gpu an index below " +
                             std::to_string(gpus.size()) + ", or a UUID from nvidia-smi -L");
  }
  return {matches.front(), gpus[matches.front()]};
}

void* OwnContext::address_of(const std::string& symbol) const {
  void* address = dlsym(driver_, symbol.c_str());
  if (address == nullptr) {
    throw std::runtime_error("the NVIDIA driver has no " + symbol + "; install a newer one");
  }
  return address;
}

void OwnContext::fail(const std::string& symbol, int result) const {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    throw std::runtime_error("the GPU has no room for another context; use fewer --workers");
  }
  const char* reason = nullptr;
  CTXBROKER_DRIVER_CALL(*this, cuGetErrorString).function(static_cast<CUresult>(result), &reason);
  throw std::runtime_error(
      symbol + " failed: " + (reason != nullptr ? reason : "error " + std::to_string(result)));
}

OwnContext::OwnContext(const std::string& gpu) {
  const auto [ordinal, uuid] = find_gpu(gpu);
  gpu_ = uuid;

  driver_ = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (driver_ == nullptr) {
    throw std::runtime_error("cannot load libcuda.so.1; install the NVIDIA driver");
  }
  CUdevice device = 0;
  CUcontext context = nullptr;
  CTXBROKER_DRIVER_CALL(*this, cuInit)(0U);
  CTXBROKER_DRIVER_CALL(*this, cuDeviceGet)(&device, ordinal);
  CTXBROKER_DRIVER_CALL(*this, cuDevicePrimaryCtxRetain)(&context, device);
  CTXBROKER_DRIVER_CALL(*this, cuCtxSetCurrent)(context);
}

std::size_t OwnContext::used_bytes() const {
  std::size_t free = 0;
  std::size_t total = 0;
  CTXBROKER_DRIVER_CALL(*this, cuMemGetInfo)(&free, &total);
  return total - free;
}

std::vector<unsigned> OwnContext::run(const Image& image, const char* kernel,
                                      unsigned count) const {
  std::vector<unsigned> values(count);
  const std::size_t bytes = values.size() * sizeof(unsigned);
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  CUdeviceptr address = 0;
  CTXBROKER_DRIVER_CALL(*this, cuModuleLoadData)(&module, image.cuda.data());
  CTXBROKER_DRIVER_CALL(*this, cuModuleGetFunction)(&function, module, kernel);
  CTXBROKER_DRIVER_CALL(*this, cuMemAlloc)(&address, bytes);

  const LaunchConfig config = LaunchConfig::over(count);
  std::array<void*, 2> arguments{&address, &count};
  CTXBROKER_DRIVER_CALL(*this, cuLaunchKernel)
  (function, config.grid.x, 1U, 1U, config.block.x, 1U, 1U, 0U, nullptr, arguments.data(), nullptr);
  CTXBROKER_DRIVER_CALL(*this, cuMemcpyDtoH)(values.data(), address, bytes);
  return values;
}

}  // namespace ctxbroker::bench
