// Just enough of the CUDA driver to launch the kernels, opened at run time.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "kernels/collective.hpp"
#include "tests/kernels/reference.hpp"

namespace ctxbroker::kernels::test {

/// The first GPU, with gpu_image() loaded. All work goes to the default stream.
/// A driver call that fails throws std::runtime_error, naming the call and the error.
class Gpu {
 public:
  /// Null if there is no driver or no GPU.
  [[nodiscard]] static std::unique_ptr<Gpu> open();
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  [[nodiscard]] unsigned multiprocessors() const;
  [[nodiscard]] std::size_t free_bytes() const;
  [[nodiscard]] int local_bytes_of(const std::string& kernel) const;

  /// At least `bytes` of device memory, valid until the next call.
  [[nodiscard]] std::uint64_t scratch(std::size_t bytes);
  void upload(std::uint64_t target, const Memory& source) const;
  /// Waits for all earlier work.
  [[nodiscard]] Memory download(std::uint64_t source, std::size_t bytes) const;
  void copy(std::uint64_t target, std::uint64_t source, std::size_t bytes) const;
  void launch(GpuLaunch launch) const;

  /// The best of many timings of what `enqueue` starts.
  [[nodiscard]] double microseconds(const std::function<void()>& enqueue) const;

 private:
  explicit Gpu(void* library);
  [[nodiscard]] CUfunction function(const std::string& kernel) const;

  void* library_;
  CUdevice device_ = 0;
  CUmodule module_ = nullptr;
  CUdeviceptr scratch_ = 0;
  std::size_t scratch_bytes_ = 0;
};

}  // namespace ctxbroker::kernels::test
