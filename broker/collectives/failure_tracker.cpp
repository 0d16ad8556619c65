#include "broker/collectives/failure_tracker.hpp"

#include <algorithm>

#include "ipc/commands/operation.hpp"

namespace ctxbroker::broker {
namespace {

using ipc::text;

const char* verb(Departure departure) {
  using enum Departure;
  return departure == kDeath ? "died" : departure == kAbort ? "aborted" : "left";
}

}  // namespace

void FailureTracker::check_posted(const OperationMatcher::Match& match) {
  const Participant& own = match.state.participants[match.index];
  const Participant& first = *match.state.first_posted;
  if (match.state.failure) {
    stall(own, match.state.failure);
  } else if (!ipc::agree(first.operation, own.operation)) {
    fail(match.key, match.state, Code::kMismatch,
         disagreement(first.rank, first.operation, own.rank, own.operation));
  } else {
    fail_if_hopeless(match.key, match.state);
  }
}

void FailureTracker::record_departure(std::uint32_t rank, Departure departure) {
  departed_.insert(rank);
  ranks_[rank].departure = departure;
  ranks_[rank].departed_at = time_.now();
}

void FailureTracker::depart(std::uint32_t rank, Departure departure) {
  // The abort has failed all that the rank was part of, and stays the cause of what comes later.
  if (ranks_[rank].departure == Departure::kAbort) departure = Departure::kAbort;
  if (departure == Departure::kLeave && ranks_[rank].error) departure = Departure::kAbort;
  record_departure(rank, departure);
  if (membership_.joining()) {
    membership_.note_early_departure(rank, verb(departure));
  } else if (RemotePeers* const peers = membership_.remote_peers()) {
    peers->depart(rank, departure, matcher_.posted_by(rank));
  }
  if (departure == Departure::kAbort) abort(rank);
  fail_hopeless();
}

void FailureTracker::abort(std::uint32_t rank) {
  RankState& own = ranks_[rank];
  if (!own.error) {
    own.error = std::make_shared<Failure>(Code::kPeerFailed, "rank ", rank, " has aborted");
    membership_.notify_client(rank);
  }
  for (auto& [key, state] : matcher_.pending()) {
    fail_if_hopeless(key, state);
    if (key.involves(rank)) fail(key, state, Code::kPeerFailed, text("rank ", rank, " aborted it"));
  }
  for (const MarkRef& mark : own.stalled) mark->issue(nullptr);
  own.stalled.clear();
}

void FailureTracker::note_remote_departure(std::uint32_t rank, Departure departure,
                                           PostedCounts posted) {
  record_departure(rank, departure);
  matcher_.posted_by(rank) = std::move(posted);
  fail_hopeless();
}

void FailureTracker::note_broker_lost(const FailureRef& cause) {
  broker_lost_ = cause;
  fail_hopeless();
}

void FailureTracker::fail_operations_of_dead_ranks(ipc::Clock::duration grace) {
  const ipc::Clock::time_point long_ago = time_.now() - grace;
  const auto long_dead = [&](const RankState& rank) {
    return rank.departure == Departure::kDeath && rank.departed_at <= long_ago;
  };
  const bool all_dead = std::ranges::all_of(ranks_, long_dead);
  for (auto& [key, state] : matcher_.pending()) {
    if (key.is_collective() ? all_dead
                            : long_dead(ranks_[key.source]) && long_dead(ranks_[key.destination])) {
      fail(key, state, Code::kPeerFailed, "its ranks died while they waited for each other");
    }
  }
}

void FailureTracker::fail_if_hopeless(const OperationKey& key, OperationState& state) {
  if (state.failure) return;
  for (const std::uint32_t rank : departed_) {
    if (!key.involves(rank) || matcher_.has_posted(key, rank)) continue;
    fail(key, state, Code::kPeerFailed,
         text("rank ", rank, ' ', verb(ranks_[rank].departure.value_or(Departure::kLeave)),
              " without queuing its ",
              key.is_collective() ? ipc::describe(state.first_posted->operation) : "half"));
    return;
  }
  if (broker_lost_ && membership_.needs_other_brokers(key))
    fail(key, state, broker_lost_->code(), broker_lost_->what());
}

void FailureTracker::fail_hopeless() {
  for (auto& [key, state] : matcher_.pending()) fail_if_hopeless(key, state);
  std::erase_if(matcher_.pending(),
                [&](const auto& entry) { return can_forget(entry.first, entry.second); });
}

void FailureTracker::fail(const OperationKey& key, OperationState& state, Code code,
                          const std::string& cause) {
  if (state.failure) return;
  const FailureRef failure = key.failure(code, cause);
  RemotePeers* const peers = membership_.remote_peers();
  if (peers != nullptr && membership_.needs_other_brokers(key)) peers->veto(key, failure);
  if (!state.with_remote_peers) stall_all(state, failure);
}

void FailureTracker::stall_all(OperationState& state, const FailureRef& failure) {
  if (state.failure) return;
  state.failure = failure;
  for (const Participant& participant : state.participants) {
    if (participant.done) stall(participant, failure);
  }
}

void FailureTracker::stall(const Participant& participant, const FailureRef& failure) {
  RankState& rank = ranks_[participant.rank];
  if (rank.departure == Departure::kAbort) return participant.done->issue(nullptr);
  if (!rank.error) rank.error = failure;
  rank.stalled.push_back(participant.done);
  participant.done->stall(failure);
  membership_.notify_client(participant.rank);
}

bool FailureTracker::can_forget(const OperationKey& key, const OperationState& state) const {
  return state.failure && std::ranges::all_of(state.participants, [&](const Participant& each) {
           return matcher_.has_posted(key, each.rank) || has_departed(each.rank);
         });
}

}  // namespace ctxbroker::broker
