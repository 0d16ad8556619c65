#pragma once

#include <cstddef>
#include <ctxbroker/module.hpp>
#include <string>
#include <vector>

// cuda.h turns names such as cuMemAlloc into versioned ones, so expand the name before quoting it.
#define CTXBROKER_QUOTE(symbol) #symbol
/// The OwnContext::Call for a function of cuda.h.
#define CTXBROKER_DRIVER_CALL(context, name) (context).find<decltype(name)>(CTXBROKER_QUOTE(name))

namespace ctxbroker::bench {

struct Gpu {
  int ordinal = 0;
  std::string uuid;
};

/// `wanted` is as SessionOptions::gpu. Loads the NVIDIA driver, and throws as OwnContext does.
[[nodiscard]] Gpu find_gpu(const std::string& wanted);

/// The CUDA context of an ordinary program, with no broker: the thing to compare against.
///
/// It is for worker processes. It loads the NVIDIA driver, must stay on the thread that made it,
/// and frees nothing before the process ends. Failures throw std::runtime_error or Error.
class OwnContext {
 public:
  /// A function of the driver, which throws where that returns an error.
  template <class Function>
  struct Call {
    const OwnContext* context;
    const char* symbol;
    Function* function;

    template <class... Arguments>
    void operator()(Arguments... arguments) const {
      if (const int result = function(arguments...); result != 0) context->fail(symbol, result);
    }
  };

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

  template <class Function>
  [[nodiscard]] Call<Function> find(const char* symbol) const {
    return {this, symbol, reinterpret_cast<Function*>(address_of(symbol))};
  }

 private:
  [[nodiscard]] void* address_of(const std::string& symbol) const;
  [[noreturn]] void fail(const std::string& symbol, int result) const;

  void* driver_ = nullptr;
  std::string gpu_;
};

}  // namespace ctxbroker::bench
