#include "clientlib/core/base/nvidia.hpp"

#include <dlfcn.h>

#include <tuple>

#include "clientlib/core/base/common.hpp"
#include "ipc/nvidia/driver_library.hpp"
#include "ipc/nvidia/gpu_name.hpp"

namespace ctxbroker::core {
namespace {

std::vector<std::string> ask_driver() {
  const auto call = [&]<class... Arguments>(const char* name, Arguments... arguments) {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(nvidia_symbol(name));
    const int result = function != nullptr ? function(arguments...) : -1;
    if (result == 0) return;
    const char* words = nullptr;
    if (void* const explain = nvidia_symbol("cuGetErrorString")) {
      reinterpret_cast<int (*)(int, const char**)>(explain)(result, &words);
    }
    throw Failure(Code::kNoDevice, "no GPU: ", words != nullptr ? words : "the driver is unusable",
                  "; check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --backend host");
  };
  int count = 0;
  call("cuInit", 0U);
  call("cuDeviceGetCount", &count);
  if (count == 0) throw Failure(Code::kNoDevice, "no GPU is visible; check CUDA_VISIBLE_DEVICES");
  std::vector<std::string> uuids;
  for (int gpu = 0; gpu < count; ++gpu) {
    std::array<char, 16> uuid{};
    call("cuDeviceGetUuid_v2", uuid.data(), gpu);
    uuids.push_back(ipc::format_uuid(uuid));
  }
  return uuids;
}

}  // namespace

bool has_drop_in() { return ipc::load_drop_in_if_first(); }

void* nvidia_symbol(const char* name) {
  // Of two libraries with one name, later requests get the one that was loaded first.
  static void* const library = (std::ignore = has_drop_in(), ipc::open_nvidia_library());
  return dlsym(library, name);
}

const std::vector<std::string>& visible_gpus() {
  // Kept, as the driver refuses a forked child. Never destroyed, for calls made during exit.
  static const auto& gpus = *new std::vector<std::string>(ask_driver());
  return gpus;
}

}  // namespace ctxbroker::core
