#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "tools/common/shared.hpp"
#include "tools/common/worker_group.hpp"

namespace ctxbroker::bench {

/// Reads the memory in use on a whole GPU, with or without a broker. A child with a context of its
/// own does the reading. That context is part of every reading, so only differences mean anything.
class DeviceMeter {
 public:
  /// `gpu` is as SessionOptions::gpu. Throws if there is no such GPU.
  explicit DeviceMeter(const std::string& gpu);

  /// The GPU's whole UUID.
  [[nodiscard]] std::string gpu() const { return dial_->gpu.str(); }

  /// Waits until the figure has stood still for a moment. Throws if it does not within seconds.
  [[nodiscard]] std::int64_t used_bytes();

 private:
  struct Dial {
    tools::SharedText gpu;
    std::atomic<std::int64_t> used;
    std::atomic<std::int64_t> readings;  ///< Publishes the other two.
  };

  tools::Shared<Dial> dial_;
  tools::WorkerGroup child_;
};

}  // namespace ctxbroker::bench
