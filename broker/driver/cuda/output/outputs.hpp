#pragma once

#include <deque>
#include <mutex>

#include "broker/driver/cuda/output/print_reader.hpp"
#include "broker/driver/cuda/output/redirection.hpp"
#include "broker/driver/driver.hpp"

namespace ctxbroker::broker::cuda {

/// Makes KernelOutputs. Each gets pinned memory for asserts, and for prints, when it first has a
/// kernel that needs it. Unpinning would stall, so that memory is kept for later outputs.
/// Thread-safe. It must outlive its outputs.
class Outputs {
 public:
  /// How many may have memory for asserts at once, and how many for prints.
  static constexpr std::size_t kMaxOutputs = 4096;

  /// Stalls.
  Outputs();

  [[nodiscard]] std::unique_ptr<KernelOutput> create();
  /// For one launch or node. `output` is from create(). If it is null, a failed assert traps and
  /// prints go nowhere. Throws kLimit or kOutOfMemory.
  [[nodiscard]] static kernels::OutputTag tag_for(KernelOutput* output,
                                                  const TagParameter& parameter);

 private:
  class Output;

  struct Asserts {
    kernels::AssertArea& area;
    kernels::OutputCounters* counters;
  };

  [[nodiscard]] Asserts* take_asserts();
  [[nodiscard]] PrintReader* take_reader();

  kernels::OutputCounters* counters_ =
      nullptr;  // On the GPU. Areas and rings use different members.
  std::mutex mutex_;
  std::deque<Asserts> asserts_;
  std::deque<PrintReader> readers_;
  std::vector<Asserts*> free_asserts_;
  std::vector<PrintReader*> free_readers_;
};

}  // namespace ctxbroker::broker::cuda
