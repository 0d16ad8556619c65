// The drop-in as a whole: whether it has started, and which GPUs it shows.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "clientlib/core/callbacks.hpp"
#include "clientlib/core/nvidia.hpp"
#include "clientlib/cuda/common.hpp"

namespace ctxbroker::cuda {

/// Whether cuInit has succeeded, in this process and not in a parent that forked it.
[[nodiscard]] bool started();

/// Whether the backend is the host driver, so that NVIDIA's is never loaded.
[[nodiscard]] bool on_host();

/// The version of CUDA whose calls api_table.inc lists.
inline constexpr int kNewestKnownVersion = 13050;

/// NVIDIA's own function of this name.
template <class Function>
Function* nvidia_function(const char* name) {
  void* const function = core::nvidia_symbol(name);
  if (function == nullptr) refuse(name);
  return reinterpret_cast<Function*>(function);
}
#define CTXBROKER_NVIDIA(name)                                              \
  ([] {                                                                     \
    static auto* const function = nvidia_function<decltype(::name)>(#name); \
    return function;                                                        \
  }())

/// A GPU, and this process's session with one of its brokers. Thread-safe.
class Gpu {
 public:
  Gpu(CUdevice driver_ordinal, std::string gpu_name, int broker_index)
      : real(driver_ordinal), name(std::move(gpu_name)), broker(broker_index) {}

  /// Connects at the first call.
  [[nodiscard]] const core::SessionRef& session();
  [[nodiscard]] core::Session* session_if_connected() const {
    return connected_.load(std::memory_order_acquire);
  }
  [[nodiscard]] core::Callbacks& callbacks();

  const CUdevice real;     ///< Its ordinal for NVIDIA's driver, or the host driver's index.
  const std::string name;  ///< For ipc::BrokerId.
  const int broker;        ///< Not 0 only where virtual devices are spread over several brokers.

 private:
  std::mutex mutex_;
  core::SessionRef session_;
  std::atomic<core::Session*> connected_ = nullptr;
  std::shared_ptr<core::Callbacks> callbacks_;
};

/// Virtual devices included. NVIDIA's driver and runtime know only the first real_count() of them.
[[nodiscard]] int device_count();
[[nodiscard]] int real_count();
/// The ordinal by which they know the GPU of a valid device.
[[nodiscard]] inline CUdevice real_ordinal(CUdevice device) { return device % real_count(); }

/// Ends each call that gives memory back: CUDA promises that other processes can then have it.
void flush_frees();

/// Throws CUDA_ERROR_INVALID_DEVICE.
[[nodiscard]] Gpu& gpu_of(CUdevice ordinal);
[[nodiscard]] int device_attribute(CUdevice_attribute attribute, CUdevice device);

}  // namespace ctxbroker::cuda
