#include "clientlib/cuda/devices/gpus.hpp"

#include <deque>

#include "clientlib/cuda/base/refusals.hpp"

namespace ctxbroker::cuda {
namespace {

struct Devices {
  std::deque<Gpu> gpus;
  std::vector<Gpu*> by_ordinal;
  int real = 0;
};

Devices& shown() { return forever<Devices>(); }

}  // namespace

CUresult show_gpus(const std::vector<std::pair<CUdevice, std::string>>& names,
                   std::vector<int> brokers) {
  if (names.empty()) return CUDA_ERROR_NO_DEVICE;
  Devices& all = shown();
  all.real = static_cast<int>(names.size());
  brokers.resize(std::max(brokers.size(), names.size()));
  for (const int broker : brokers) {
    const auto& name = names[all.by_ordinal.size() % names.size()];
    const auto known = std::ranges::find_if(
        all.gpus, [&](const Gpu& gpu) { return gpu.real == name.first && gpu.broker == broker; });
    all.by_ordinal.push_back(known != all.gpus.end()
                                 ? &*known
                                 : &all.gpus.emplace_back(name.first, name.second, broker));
  }
  return kOk;
}

const core::SessionRef& Gpu::session() {
  if (session_if_connected() != nullptr) return session_;
  const std::lock_guard lock(mutex_);
  if (!session_) {
    const ipc::Backend backend = on_host() ? ipc::Backend::kHost : ipc::Backend::kCuda;
    try {
      const ipc::BrokerId first = core::choose_broker(backend, name, "");
      session_ = core::process_session(
          broker == 0 ? first : ipc::BrokerId(backend, name, ipc::text(first.name(), '-', broker)));
    } catch (const Failure& failure) {
      throw Failure(Code::kBrokerGone, failure.what());
    }
    callbacks_ = std::make_shared<core::Callbacks>(session_);
    connected_.store(session_.get(), std::memory_order_release);
    send_refusals_to(*session_);
  }
  return session_;
}

core::Callbacks& Gpu::callbacks() {
  std::ignore = session();
  return *callbacks_;
}

int device_count() { return static_cast<int>(shown().by_ordinal.size()); }

int real_count() { return shown().real; }

void flush_frees() {
  for (const Gpu& gpu : shown().gpus) {
    if (core::Session* const session = gpu.session_if_connected()) session->memory.flush_frees();
  }
}

Gpu& gpu_of(CUdevice ordinal) {
  require(ordinal >= 0 && ordinal < device_count(), "there is no such device",
          CUDA_ERROR_INVALID_DEVICE);
  return *shown().by_ordinal[static_cast<std::size_t>(ordinal)];
}

}  // namespace ctxbroker::cuda
