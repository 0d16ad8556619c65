#include "broker/streams/work_in_flight.hpp"

#include <utility>

namespace ctxbroker::broker {
namespace {

/// The share of `took` that a command of `cost` has among commands of `total` cost.
Duration share(Duration took, Duration cost, Duration total) {
  return std::chrono::duration_cast<Duration>(took * (std::chrono::duration<double>(cost) / total));
}

}  // namespace

void WorkInFlight::end_batch(Time now) {
  if (open_.commands == 0) open_.first_issued = now;
  open_.all_issued = open_.all_issued.value_or(now);
  ended_.push_back(std::exchange(open_, {}));
}

void WorkInFlight::note_running(Time now) {
  seen_running_ = now;
  if (ended_.empty()) open_.all_issued = open_.all_issued.value_or(now);
}

void WorkInFlight::note_finished(std::size_t batches, Time now) {
  if (batches == 0) return;
  const Batch first = ended_.front();
  const Duration first_at_least =
      seen_running_ - std::max(first.all_issued.value_or(now), previous_seen_finished_);
  const Duration all_at_most = now - std::max(first.first_issued, previous_seen_running_);
  std::size_t commands = 0;
  Duration cost{};
  for (; batches > 0; --batches, ended_.pop_front()) {
    commands += ended_.front().commands;
    cost += ended_.front().cost;
  }
  for (std::size_t i = 0; i < commands; ++i, commands_.pop_front()) {
    const Command& command = commands_.front();
    if (i < first.commands && first_at_least > first.cost) {
      estimates_.note_at_least(command.key, share(first_at_least, command.cost, first.cost));
    } else if (all_at_most < cost) {
      estimates_.note_at_most(command.key, share(all_at_most, command.cost, cost));
    }
  }
  cost_ -= cost;
  previous_seen_running_ = seen_running_;
  previous_seen_finished_ = now;
}

Duration WorkInFlight::backlog(Time now) const {
  if (ended_.empty() && open_.commands == 0) return {};
  return std::max(cost_, now - std::max(oldest().first_issued, previous_seen_finished_));
}

}  // namespace ctxbroker::broker
