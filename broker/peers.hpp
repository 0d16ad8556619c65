#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "broker/meeting.hpp"

namespace ctxbroker::broker {

enum class Parting : std::uint32_t {
  kLeave,  ///< What the rank has posted still runs.
  kAbort,  ///< It fails, and the rank's stalled streams go on.
  kDeath,  ///< As kLeave, but nothing ever frees the streams.
};

/// How many operations a rank has posted.
struct Tally {
  std::uint64_t collectives = 0;
  std::map<std::uint32_t, std::uint64_t> sends, receives;  ///< By peer.
};

// Why a rank cannot join, whether its own broker or the rendezvous finds out.

[[nodiscard]] inline Failure sizes_differ(std::uint32_t rank, std::uint32_t its,
                                          std::uint32_t earlier) {
  return Failure(Code::kMismatch, "rank ", rank, " gives the communicator's size as ", its,
                 ", but an earlier rank gave ", earlier);
}

[[nodiscard]] inline Failure joined_twice(std::uint32_t rank) {
  return Failure(Code::kMismatch, "rank ", rank,
                 " joined twice; give each rank its own number, and each communicator a new id");
}

/// What a Communicator tells the other brokers that may have ranks of it. The calls come under its
/// lock, so they only queue; the answers come through its public methods.
class Peers {
 public:
  /// The communicator needs no other broker any more.
  virtual ~Peers() = default;

  /// A rank has joined here.
  virtual void enroll(std::uint32_t rank) = 0;
  /// The communicator will never be complete.
  virtual void give_up(const FailureRef& failure) = 0;
  /// All of this broker's ranks have arrived. Communicator::conclude() follows.
  virtual void offer(const MeetingKey& key, const std::vector<Meeting::Part>& parts) = 0;
  /// Fails a meeting on every broker, unless this one has already promised to run it.
  virtual void veto(const MeetingKey& key, const FailureRef& failure) = 0;
  virtual void part(std::uint32_t rank, Parting parting, const Tally& tally) = 0;
};

}  // namespace ctxbroker::broker
