// Which brokers a job uses.
#pragma once

#include <vector>

#include "tools/common/broker_probe.hpp"
#include "tools/train/job.hpp"

namespace ctxbroker::train {

/// Starts `job.brokers` brokers, unless they run: one on each GPU from the job's own on, if there
/// are enough, and otherwise all on the job's GPU, under names of their own. Throws
/// std::invalid_argument if some would get no rank, and otherwise as tools::probe_broker() does.
[[nodiscard]] std::vector<tools::ProbedBroker> start_brokers(const Job& job);

/// Each broker gets consecutive ranks.
[[nodiscard]] inline int broker_of(const Job& job, int rank) {
  return rank * job.brokers / job.ranks;
}

}  // namespace ctxbroker::train
