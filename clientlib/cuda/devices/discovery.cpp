#include "clientlib/cuda/devices/discovery.hpp"

#include "clientlib/cuda/devices/gpus.hpp"
#include "clientlib/cuda/devices/host_device.hpp"
#include "clientlib/devices/layout.hpp"
#include "ipc/nvidia/gpu_name.hpp"
#include "util/setting.hpp"

namespace ctxbroker::cuda {
namespace {

/// What this process is to see.
struct Selection {
  std::vector<int> gpus;  ///< Positions among `uuids`, in the order of their first devices.
  std::vector<std::string> uuids;
  std::vector<int> brokers;  ///< For each virtual device.
};

Selection select_virtual(const devices::Layout& layout) {
  Selection selection{.uuids = on_host() ? host_gpus() : devices::machine_gpus()};
  const std::vector<int> gpus = layout.choose_gpus(selection.uuids);
  std::vector<std::string> uuids(gpus.size());
  std::ranges::transform(gpus, uuids.begin(), [&](int gpu) { return selection.uuids[gpu]; });
  for (const int device : layout.visible(uuids)) {
    const int gpu = gpus[device % gpus.size()];
    if (std::ranges::count(selection.gpus, gpu) == 0) selection.gpus.push_back(gpu);
    selection.brokers.push_back(device / static_cast<int>(gpus.size()) % layout.brokers);
  }
  return selection;
}

/// The program's CUDA_VISIBLE_DEVICES counts virtual devices, so the driver gets the GPUs behind
/// them.
CUresult init_for(const Selection& selection) {
  constexpr const char* kVariable = "CUDA_VISIBLE_DEVICES";
  std::string real;
  for (const int gpu : selection.gpus) real += (real.empty() ? "" : ",") + selection.uuids[gpu];
  const std::optional<std::string> own(util::setting_even_if_empty(kVariable));
  setenv(kVariable, real.c_str(), 1);
  const CUresult result = CTXBROKER_NVIDIA(cuInit)(0);
  if (own) {
    setenv(kVariable, own->c_str(), 1);
  } else {
    unsetenv(kVariable);
  }
  return result;
}

std::string version_text(int version) { return ipc::text(version / 1000, '.', version / 10 % 100); }

}  // namespace

CUresult find_gpus() {
  const std::optional<devices::Layout> layout = devices::Layout::from_environment();
  Selection selection = layout ? select_virtual(*layout) : Selection{};
  std::vector<std::pair<CUdevice, std::string>> names;
  if (on_host()) {
    if (!layout)
      selection.gpus =
          ipc::select_visible(host_gpus(), util::setting_even_if_empty("CUDA_VISIBLE_DEVICES"));
    for (const int index : selection.gpus) names.emplace_back(index, std::to_string(index));
    return show_gpus(names, selection.brokers);
  }
  int version = 0;
  CTXBROKER_NVIDIA(cuDriverGetVersion)(&version);
  if (version < 13000) {
    say_once("the NVIDIA driver is for CUDA " + version_text(version) +
             ", which is too old; install 580 or later");
    return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
  }
  if (version >= 14000) {
    say_once("the NVIDIA driver is for CUDA " + version_text(version) +
             ", which is newer than this ctxbroker; calls that it added are refused by name");
  }
  if (const CUresult result = layout ? init_for(selection) : CTXBROKER_NVIDIA(cuInit)(0);
      result != kOk)
    return result;
  for (const std::string& uuid : core::visible_gpus()) names.emplace_back(names.size(), uuid);
  return show_gpus(names, selection.brokers);
}

}  // namespace ctxbroker::cuda
