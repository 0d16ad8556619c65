#include "clientlib/devices/layout.hpp"

#include <cstdlib>

#include "ipc/base/failure.hpp"
#include "ipc/nvidia/gpu_name.hpp"
#include "util/setting.hpp"

namespace ctxbroker::devices {
namespace {

int count_in(const char* variable, int unset) {
  const std::string_view text = util::setting(variable);
  if (text.empty()) return unset;
  const std::size_t count = ipc::parse_index(text).value_or(0);
  if (count == 0 || count > kMaxDevices)
    throw ipc::Failure(ipc::Code::kNoDevice, variable, " must be 1 to ", kMaxDevices);
  return static_cast<int>(count);
}

}  // namespace

std::optional<Layout> Layout::from_environment() {
  const int devices = count_in("CTXBROKER_DEVICES", 0);
  if (devices == 0) return std::nullopt;
  const std::string_view gpus = util::setting_even_if_empty("CTXBROKER_GPUS").value_or("all");
  return Layout{devices, count_in("CTXBROKER_BROKERS", 1),
                gpus != "all" ? std::optional<std::string>(gpus) : std::nullopt};
}

std::vector<int> Layout::choose_gpus(const std::vector<std::string>& uuids) const {
  return ipc::select_visible(uuids, gpus);
}

std::vector<int> Layout::visible(const std::vector<std::string>& uuids) const {
  if (uuids.empty()) return {};
  // A UUID selects the first device on its GPU.
  std::vector<std::string> names = uuids;
  names.resize(static_cast<std::size_t>(devices));
  return ipc::select_visible(names, util::setting_even_if_empty("CUDA_VISIBLE_DEVICES"));
}

}  // namespace ctxbroker::devices
