#pragma once

#include <chrono>
#include <string>

#include "clientlib/core/module.hpp"
#include "clientlib/cuda/base/common.hpp"

namespace ctxbroker::cuda {

/// A caller's JIT options, and the way back to it for the logs. Its arrays must outlive report().
class JitRequest {
 public:
  JitRequest(unsigned count, const CUjit_option* options, void** values);

  /// Runs `compile(jit)`, and writes the outputs whether or not it throws.
  template <class Compile>
  void report(const Compile& compile) {
    try {
      compile(jit);
    } catch (const Failure&) {
      write_outputs();
      throw;
    }
    write_outputs();
  }

  core::Jit jit;

 private:
  struct Log {
    char* buffer = nullptr;
    std::size_t capacity = 0;
    void** size = nullptr;
  };

  void write_outputs();

  Log info_, error_;
  void** wall_time_ = nullptr;
  core::Clock::time_point start_ = core::Clock::now();
};

/// Throws CUDA_ERROR_FILE_NOT_FOUND.
[[nodiscard]] std::string read_file(const char* path);

}  // namespace ctxbroker::cuda
