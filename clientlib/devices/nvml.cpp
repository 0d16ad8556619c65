// Virtual devices for NVML, by which PyTorch counts devices. Only the count and the indices change.
// None of this starts CUDA, so a process may still fork afterwards.
#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "clientlib/devices/layout.hpp"
#include "ipc/base/failure.hpp"
#include "ipc/nvidia/driver_library.hpp"

namespace ctxbroker::devices {
namespace {

constexpr int kSuccess = 0;
constexpr int kInvalidArgument = 2;
constexpr int kDriverNotLoaded = 9;
constexpr int kFunctionNotFound = 13;
constexpr int kUnknown = 999;

void* nvml_library() {
  constexpr const char* kName = "libnvidia-ml.so.1";
  // Of two libraries with one name, later requests get the one that was loaded first: ours.
  static void* const library = (dlopen(kName, RTLD_NOW), ipc::open_nvidia_library(kName));
  return library;
}

int missing() { return nvml_library() == nullptr ? kDriverNotLoaded : kFunctionNotFound; }
const char* no_error_text() { return "NVIDIA's libnvidia-ml.so.1 is not installed"; }

void* real(const char* name) {
  void* const function = nvml_library() != nullptr ? dlsym(nvml_library(), name) : nullptr;
  if (function != nullptr) return function;
  return std::string_view(name) == "nvmlErrorString" ? reinterpret_cast<void*>(no_error_text)
                                                     : reinterpret_cast<void*>(missing);
}

/// Throws the code of a call that fails.
struct Refused {
  int code;
};

template <class... Arguments>
void call(const char* name, Arguments... arguments) {
  const int code = reinterpret_cast<int (*)(Arguments...)>(real(name))(arguments...);
  if (code != kSuccess) throw Refused{code};
}

struct Gpus {
  std::vector<void*> handles;
  std::vector<std::string> uuids;
};

Gpus list_gpus() {
  unsigned count = 0;
  call("nvmlDeviceGetCount_v2", &count);
  Gpus gpus{std::vector<void*>(count)};
  for (unsigned index = 0; index < count; ++index) {
    std::array<char, 96> uuid{};
    call("nvmlDeviceGetHandleByIndex_v2", index, &gpus.handles[index]);
    call("nvmlDeviceGetUUID", gpus.handles[index], uuid.data(),
         static_cast<unsigned>(uuid.size() - 1));
    gpus.uuids.emplace_back(uuid.data());
  }
  return gpus;
}

/// NVML's handle for each virtual device.
std::vector<void*> list_devices() {
  const Gpus all = list_gpus();
  const std::optional<Layout> layout = Layout::from_environment();
  if (!layout) return all.handles;
  const std::vector<int> gpus = layout->choose_gpus(all.uuids);
  std::vector<void*> devices(gpus.empty() ? 0 : layout->devices);
  for (std::size_t device = 0; device < devices.size(); ++device)
    devices[device] = all.handles[gpus[device % gpus.size()]];
  return devices;
}

template <class T, class Pick>
int answer(T* result, const Pick& pick) noexcept {
  try {
    if (result == nullptr) return kInvalidArgument;
    *result = pick(list_devices());
    return kSuccess;
  } catch (const Refused& refused) {
    return refused.code;
  } catch (const std::out_of_range&) {
    return kInvalidArgument;
  } catch (const std::exception&) {
    return kUnknown;
  }
}

int get_count(unsigned* count) {
  return answer(count, [](const std::vector<void*>& devices) {
    return static_cast<unsigned>(devices.size());
  });
}

int get_handle(unsigned index, void** handle) {
  return answer(handle, [&](const std::vector<void*>& devices) { return devices.at(index); });
}

/// The devices of one GPU share its handle, so this gives the first.
int get_index(void* handle, unsigned* index) {
  return answer(index, [&](const std::vector<void*>& devices) {
    const auto found = std::find(devices.begin(), devices.end(), handle);
    if (found == devices.end()) throw Refused{kInvalidArgument};
    return static_cast<unsigned>(found - devices.begin());
  });
}

void* find_entry(const char* symbol) {
  const std::string_view name = symbol;
  if (name == "nvmlDeviceGetCount" || name == "nvmlDeviceGetCount_v2")
    return reinterpret_cast<void*>(get_count);
  if (name.starts_with("nvmlDeviceGetHandleByIndex")) return reinterpret_cast<void*>(get_handle);
  return name == "nvmlDeviceGetIndex" ? reinterpret_cast<void*>(get_index) : real(symbol);
}

}  // namespace

std::vector<std::string> machine_gpus() try {
  call("nvmlInit_v2");
  std::vector<std::string> uuids = list_gpus().uuids;
  call("nvmlShutdown");
  return uuids;
} catch (const Refused& refused) {
  throw ipc::Failure(ipc::Code::kNoDevice, "virtual devices need NVML, which gave error ",
                     refused.code, "; check nvidia-smi");
}

}  // namespace ctxbroker::devices

extern "C" [[gnu::visibility("default")]] void* ctxbroker_nvml_entry(const char* symbol) {
  return ctxbroker::devices::find_entry(symbol);
}
