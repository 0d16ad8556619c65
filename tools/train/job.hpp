#pragma once

#include <cstdint>
#include <ctxbroker/session.hpp>
#include <string>

namespace ctxbroker::train {

/// What the user asked for.
struct Job {
  /// Keeps the kernels' indices within an int.
  static constexpr int kMaxBatch = 16'384;
  static constexpr int kMaxSteps = 10'000'000;

  std::string text_file;
  int ranks = 1;
  int brokers = 1;
  int steps = 300;
  int batch = 64;  ///< The windows in one step, over all ranks.
  std::uint64_t seed = 0;
  SessionOptions session;
};

}  // namespace ctxbroker::train
