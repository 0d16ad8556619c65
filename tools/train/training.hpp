// The parent's side of a training run.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <ctxbroker/session.hpp>
#include <functional>
#include <string>
#include <vector>

#include "tools/train/job.hpp"
#include "tools/train/worker.hpp"

namespace ctxbroker::train {

/// What is known of a run so far.
struct Run {
  // Known from the start.
  Job job;
  DeviceInfo device;  ///< Of rank 0, as all the memory figures are.
  std::size_t text_bytes = 0;
  MemoryInfo memory_before;  ///< With the brokers running, and no worker yet.
  std::vector<pid_t> broker_pids;
  std::vector<pid_t> pids;
  int ranks_on_device = 0;  ///< The first so many ranks share its GPU.

  std::vector<float> losses;  ///< Grows as the steps finish.

  // Known at the end.
  std::vector<RankResult> ranks;
  MemoryInfo memory;
  double seconds = 0;
  std::string sample;  ///< Any bytes.
};

/// Trains in `job.ranks` forked processes. Calls `progress` once they have started, and again for
/// each step. Throws std::invalid_argument for a bad job or text, and otherwise as
/// tools::WorkerGroup does. Either way, no worker is left.
[[nodiscard]] Run train(const Job& job, const std::function<void(const Run&)>& progress);

}  // namespace ctxbroker::train
