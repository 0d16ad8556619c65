#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "broker/base/time_source.hpp"
#include "broker/collectives/operation_matcher.hpp"

namespace ctxbroker::broker {

/// Fails the operations of a communicator that can never run, stalls the streams behind those
/// operations, and keeps each rank's first error. Guarded by the communicator's mutex.
class FailureTracker {
 public:
  FailureTracker(Membership& membership, OperationMatcher& matcher, const TimeSource& time)
      : membership_(membership), matcher_(matcher), time_(time), ranks_(membership.size()) {}

  [[nodiscard]] bool has_departed(std::uint32_t rank) const { return departed_.contains(rank); }
  /// The rank's first error, or null.
  [[nodiscard]] const FailureRef& error_of(std::uint32_t rank) const { return ranks_[rank].error; }
  [[nodiscard]] bool has_stalled_streams(std::uint32_t rank) const {
    return !ranks_[rank].stalled.empty();
  }

  /// Fails an operation that a rank has just posted, if the ranks disagree or it can never run.
  void check_posted(const OperationMatcher::Match& match);
  /// Fails the operation on every broker. Only the first failure counts.
  void fail(const OperationKey& key, OperationState& state, Code code, const std::string& cause);
  /// Fails the operation on this broker alone, by stalling the streams of its participants.
  void stall_all(OperationState& state, const FailureRef& failure);
  /// Whether the operation has failed, and every participant has posted it or departed.
  [[nodiscard]] bool can_forget(const OperationKey& key, const OperationState& state) const;

  // As in Communicator.

  void depart(std::uint32_t rank, Departure departure);
  void note_remote_departure(std::uint32_t rank, Departure departure, PostedCounts posted);
  void note_broker_lost(const FailureRef& cause);
  void fail_operations_of_dead_ranks(ipc::Clock::duration grace);

 private:
  struct RankState {
    std::optional<Departure> departure;
    ipc::Clock::time_point departed_at;
    FailureRef error;
    std::vector<MarkRef> stalled;
  };

  void record_departure(std::uint32_t rank, Departure departure);
  void abort(std::uint32_t rank);
  void stall(const Participant& participant, const FailureRef& failure);
  void fail_if_hopeless(const OperationKey& key, OperationState& state);
  void fail_hopeless();

  Membership& membership_;
  OperationMatcher& matcher_;
  const TimeSource& time_;
  std::vector<RankState> ranks_;
  std::set<std::uint32_t> departed_;
  FailureRef broker_lost_;
};

}  // namespace ctxbroker::broker
