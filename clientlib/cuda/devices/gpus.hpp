// The GPUs that the drop-in shows, and the sessions with their brokers.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "clientlib/core/callbacks.hpp"
#include "clientlib/cuda/base/nvidia_driver.hpp"
#include "clientlib/cuda/base/process_state.hpp"

namespace ctxbroker::cuda {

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

/// For cuInit. `names` has the driver's ordinal and the name of each real GPU, and `brokers` the
/// broker of each virtual device, if there are any.
[[nodiscard]] CUresult show_gpus(const std::vector<std::pair<CUdevice, std::string>>& names,
                                 std::vector<int> brokers);

/// Virtual devices included. NVIDIA's driver and runtime know only the first real_count() of them.
[[nodiscard]] int device_count();
[[nodiscard]] int real_count();
/// The ordinal by which NVIDIA's driver and runtime know the GPU of a valid device.
[[nodiscard]] inline CUdevice real_ordinal(CUdevice device) { return device % real_count(); }

/// Ends each call that gives memory back: CUDA promises that other processes can then have it.
void flush_frees();

/// Throws CUDA_ERROR_INVALID_DEVICE.
[[nodiscard]] Gpu& gpu_of(CUdevice ordinal);
[[nodiscard]] int device_attribute(CUdevice_attribute attribute, CUdevice device);

}  // namespace ctxbroker::cuda
