#pragma once

#include <cstddef>
#include <ctxbroker/module.hpp>
#include <string>
#include <vector>

namespace ctxbroker::bench {

/// The CUDA context of an ordinary program, with no broker: the thing to compare against.
///
/// It is for worker processes. It loads the NVIDIA driver, must stay on the thread that made it,
/// and frees nothing before the process ends. Failures throw std::runtime_error or Error.
class OwnContext {
 public:
  /// `gpu` is as SessionOptions::gpu.
  explicit OwnContext(const std::string& gpu);

  /// The GPU's whole UUID.
  [[nodiscard]] const std::string& gpu() const { return gpu_; }

  /// On the whole device.
  [[nodiscard]] std::size_t used_bytes() const;

  /// Allocates `count` values, runs `kernel(values, count)` with a thread for each, and returns
  /// them. They stay allocated.
  [[nodiscard]] std::vector<unsigned> run(const Image& image, const char* kernel,
                                          unsigned count) const;

 private:
  template <class Function, class... Arguments>
  void call(const char* symbol, Arguments... arguments) const;

  void* driver_ = nullptr;
  std::string gpu_;
};

}  // namespace ctxbroker::bench
