#include "tests/kernels/gpu.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <stdexcept>

// cuda.h renames calls to their current version, so the name is expanded before it is quoted.
#define QUOTED(name) #name
#define FIND(library, name) reinterpret_cast<decltype(&(name))>(find(library, QUOTED(name)))
#define CALL(name, ...) check(library_, #name, FIND(library_, name)(__VA_ARGS__))

namespace ctxbroker::kernels::test {
namespace {

void* find(void* library, const std::string& name) {
  void* symbol = dlsym(library, name.c_str());
  if (symbol == nullptr) throw std::runtime_error("the driver has no " + name);
  return symbol;
}

void check(void* library, const std::string& call, CUresult result) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  FIND(library, cuGetErrorName)(result, &name);
  throw std::runtime_error(call + ": " + (name != nullptr ? name : std::to_string(result)));
}

}  // namespace

std::unique_ptr<Gpu> Gpu::open() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);  // Never closed: the driver starts threads.
  int count = 0;
  if (library == nullptr || FIND(library, cuInit)(0) != CUDA_SUCCESS ||
      FIND(library, cuDeviceGetCount)(&count) != CUDA_SUCCESS || count == 0) {
    return nullptr;
  }
  return std::unique_ptr<Gpu>(new Gpu(library));
}

Gpu::Gpu(void* library) : library_(library) {
  CUcontext context = nullptr;
  CALL(cuDeviceGet, &device_, 0);
  CALL(cuDevicePrimaryCtxRetain, &context, device_);
  CALL(cuCtxSetCurrent, context);
  CALL(cuModuleLoadData, &module_, gpu_image().data());
}

// The module and the memory go with the context.
Gpu::~Gpu() { FIND(library_, cuDevicePrimaryCtxRelease)(device_); }

unsigned Gpu::multiprocessors() const {
  int count = 0;
  CALL(cuDeviceGetAttribute, &count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device_);
  return static_cast<unsigned>(count);
}

std::size_t Gpu::free_bytes() const {
  std::size_t free = 0;
  std::size_t total = 0;
  CALL(cuMemGetInfo, &free, &total);
  return free;
}

CUfunction Gpu::function(const std::string& kernel) const {
  CUfunction found = nullptr;
  CALL(cuModuleGetFunction, &found, module_, kernel.c_str());
  return found;
}

int Gpu::local_bytes_of(const std::string& kernel) const {
  int bytes = 0;
  CALL(cuFuncGetAttribute, &bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function(kernel));
  return bytes;
}

std::uint64_t Gpu::scratch(std::size_t bytes) {
  if (bytes <= scratch_bytes_) return scratch_;
  if (scratch_ != 0) CALL(cuMemFree, scratch_);
  CALL(cuMemAlloc, &scratch_, bytes);
  scratch_bytes_ = bytes;
  return scratch_;
}

void Gpu::upload(std::uint64_t target, const Memory& source) const {
  CALL(cuMemcpyHtoD, target, source.data(), source.size());
}

Memory Gpu::download(std::uint64_t source, std::size_t bytes) const {
  Memory memory(bytes);
  CALL(cuMemcpyDtoH, memory.data(), source, bytes);
  return memory;
}

void Gpu::copy(std::uint64_t target, std::uint64_t source, std::size_t bytes) const {
  CALL(cuMemcpyDtoDAsync, target, source, bytes, nullptr);
}

void Gpu::launch(GpuLaunch launch) const {
  std::size_t bytes = launch.parameters.size();
  void* extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, launch.parameters.data(),
                   CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes, CU_LAUNCH_PARAM_END};
  CALL(cuLaunchKernel, function(launch.kernel), launch.blocks_x, launch.blocks_y, 1, launch.threads,
       1, 1, 0, nullptr, nullptr, extra);
}

double Gpu::microseconds(const std::function<void()>& enqueue) const {
  using Clock = std::chrono::steady_clock;
  constexpr int kRounds = 30;
  constexpr int kBackToBack = 10;  // Hides the latency of the launch and of the wait.
  double best = std::numeric_limits<double>::infinity();
  for (int round = 0; round < kRounds; ++round) {
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < kBackToBack; ++i) enqueue();
    CALL(cuStreamSynchronize, nullptr);
    best = std::min(best, std::chrono::duration<double, std::micro>(Clock::now() - start).count());
  }
  return best / kBackToBack;
}

}  // namespace ctxbroker::kernels::test
