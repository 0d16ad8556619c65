#include "tools/bench/own_context.hpp"

#include <cuda.h>
#include <dlfcn.h>

#include <array>
#include <ctxbroker/session.hpp>
#include <ctxbroker/stream.hpp>
#include <stdexcept>

// cuda.h turns names such as cuMemAlloc into versioned ones, so expand the name before quoting it.
#define CTXBROKER_QUOTE(symbol) #symbol
#define CTXBROKER_CALL(name, ...) call<decltype(name)>(CTXBROKER_QUOTE(name), __VA_ARGS__)

namespace ctxbroker::bench {
namespace {

template <class Function>
Function* find(void* driver, const std::string& symbol) {
  void* address = dlsym(driver, symbol.c_str());
  if (address == nullptr) {
    throw std::runtime_error("the NVIDIA driver has no " + symbol + "; install a newer one");
  }
  return reinterpret_cast<Function*>(address);
}

int ordinal_of(const std::string& wanted, const std::vector<std::string>& gpus) {
  const bool is_index = wanted.find_first_not_of("0123456789") == std::string::npos;
  std::vector<int> matches;
  for (int i = 0; i < static_cast<int>(gpus.size()); ++i) {
    if (is_index ? wanted == std::to_string(i) : gpus[i].starts_with(wanted)) matches.push_back(i);
  }
  if (matches.size() != 1) {
    throw std::runtime_error("'" + wanted + "' does not name one GPU; give --gpu an index below " +
                             std::to_string(gpus.size()) + ", or a UUID from nvidia-smi -L");
  }
  return matches.front();
}

}  // namespace

template <class Function, class... Arguments>
void OwnContext::call(const char* symbol, Arguments... arguments) const {
  const CUresult result = find<Function>(driver_, symbol)(arguments...);
  if (result == CUDA_SUCCESS) return;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    throw std::runtime_error("the GPU has no room for another context; use fewer --workers");
  }
  const char* reason = nullptr;
  find<decltype(cuGetErrorString)>(driver_, "cuGetErrorString")(result, &reason);
  throw std::runtime_error(std::string(symbol) + " failed: " +
                           (reason != nullptr ? reason : "error " + std::to_string(result)));
}

OwnContext::OwnContext(const std::string& gpu) {
  const std::vector<std::string> gpus = list_gpus();
  const int ordinal = ordinal_of(gpu.empty() ? "0" : gpu, gpus);
  gpu_ = gpus[ordinal];

  driver_ = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (driver_ == nullptr) {
    throw std::runtime_error("cannot load libcuda.so.1; install the NVIDIA driver");
  }
  CUdevice device = 0;
  CUcontext context = nullptr;
  CTXBROKER_CALL(cuInit, 0U);
  CTXBROKER_CALL(cuDeviceGet, &device, ordinal);
  CTXBROKER_CALL(cuDevicePrimaryCtxRetain, &context, device);
  CTXBROKER_CALL(cuCtxSetCurrent, context);
}

std::size_t OwnContext::used_bytes() const {
  std::size_t free = 0;
  std::size_t total = 0;
  CTXBROKER_CALL(cuMemGetInfo, &free, &total);
  return total - free;
}

std::vector<unsigned> OwnContext::run(const Image& image, const char* kernel,
                                      unsigned count) const {
  std::vector<unsigned> values(count);
  const std::size_t bytes = values.size() * sizeof(unsigned);
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  CUdeviceptr address = 0;
  CTXBROKER_CALL(cuModuleLoadData, &module, image.cuda.data());
  CTXBROKER_CALL(cuModuleGetFunction, &function, module, kernel);
  CTXBROKER_CALL(cuMemAlloc, &address, bytes);

  const LaunchConfig config = LaunchConfig::over(count);
  std::array<void*, 2> arguments{&address, &count};
  CTXBROKER_CALL(cuLaunchKernel, function, config.grid.x, 1U, 1U, config.block.x, 1U, 1U, 0U,
                 nullptr, arguments.data(), nullptr);
  CTXBROKER_CALL(cuMemcpyDtoH, values.data(), address, bytes);
  return values;
}

}  // namespace ctxbroker::bench
