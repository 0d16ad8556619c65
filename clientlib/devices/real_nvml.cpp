#include "clientlib/devices/real_nvml.hpp"

#include <dlfcn.h>

#include <array>

#include "ipc/nvidia/driver_library.hpp"

namespace ctxbroker::devices::nvml {
namespace {

void* nvml_library() {
  constexpr const char* kName = "libnvidia-ml.so.1";
  // Of two libraries with one name, later requests get the one that was loaded first: ours.
  static void* const library = (dlopen(kName, RTLD_NOW), ipc::open_nvidia_library(kName));
  return library;
}

int missing() { return nvml_library() == nullptr ? kDriverNotLoaded : kFunctionNotFound; }
const char* no_error_text() { return "NVIDIA's libnvidia-ml.so.1 is not installed"; }

}  // namespace

void* real(const char* name) {
  void* const function = nvml_library() != nullptr ? dlsym(nvml_library(), name) : nullptr;
  if (function != nullptr) return function;
  return std::string_view(name) == "nvmlErrorString" ? reinterpret_cast<void*>(no_error_text)
                                                     : reinterpret_cast<void*>(missing);
}

std::string uuid_of(void* gpu) {
  std::array<char, 96> uuid{};
  call("nvmlDeviceGetUUID", gpu, uuid.data(), static_cast<unsigned>(uuid.size() - 1));
  return uuid.data();
}

std::vector<GpuProcess> compute_processes(void* gpu) {
  constexpr unsigned kMostProcesses = 4096;
  unsigned found = kMostProcesses;
  std::vector<GpuProcess> processes(found);
  call("nvmlDeviceGetComputeRunningProcesses_v3", gpu, &found, processes.data());
  processes.resize(found);
  return processes;
}

}  // namespace ctxbroker::devices::nvml
