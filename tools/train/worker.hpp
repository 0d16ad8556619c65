// What each worker process does.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <ctxbroker/communicator.hpp>
#include <ctxbroker/session.hpp>
#include <string_view>

#include "tools/common/shared.hpp"
#include "tools/train/job.hpp"

namespace ctxbroker::train {

struct RankResult {
  std::uint64_t checksum = 0;    ///< Of the final parameters.
  std::size_t buffer_bytes = 0;  ///< The device memory that backs this rank's tensors.
  bool driver_loaded = false;
};

/// Where the workers leave their results. Rank 0 writes all but `ranks`.
struct Scoreboard {
  struct Summary {
    std::atomic<int> steps_done;  ///< Publishes that many `losses`.
    double seconds;               ///< For all the steps, without the start-up.
    MemoryInfo memory;            ///< Read while every rank holds its model.
    tools::SharedText sample;
  };

  explicit Scoreboard(const Job& job) : losses(job.steps), ranks(job.ranks) {}

  tools::Shared<Summary> summary;
  tools::Shared<float> losses;
  tools::Shared<RankResult> ranks;
};

/// Joins the other ranks on the broker of `job.session`, trains, and fills in `board`.
void run_rank(const Job& job, std::string_view text, const CommunicatorId& id, int rank,
              const Scoreboard& board);

}  // namespace ctxbroker::train
