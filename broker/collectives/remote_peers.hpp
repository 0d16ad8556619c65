#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "broker/collectives/operation_state.hpp"

namespace ctxbroker::broker {

/// How a rank ends its membership of a communicator.
enum class Departure : std::uint32_t {
  kLeave,  ///< The operations that the rank has posted still run.
  kAbort,  ///< Those operations fail, and the rank's stalled streams go on.
  kDeath,  ///< As kLeave, but the rank's stalled streams never go on.
};

/// How many operations a rank has posted.
struct PostedCounts {
  std::uint64_t collectives = 0;
  std::map<std::uint32_t, std::uint64_t> sends, receives;  ///< By peer.
};

/// A communicator's way to the other brokers that may have some of its ranks. The communicator
/// calls these under its lock, so each only queues a message. Answers come through the public
/// methods of Communicator.
class RemotePeers {
 public:
  /// The communicator needs no other broker any more.
  virtual ~RemotePeers() = default;

  /// `rank` has joined on this broker.
  virtual void enroll(std::uint32_t rank) = 0;
  /// The communicator will never be complete.
  virtual void give_up(const FailureRef& failure) = 0;
  /// All this broker's participants have arrived. Communicator::conclude() follows.
  virtual void note_all_arrived(const OperationKey& key,
                                const std::vector<Participant>& participants) = 0;
  /// Fails an operation on every broker, unless this broker has already promised to run it.
  virtual void veto(const OperationKey& key, const FailureRef& failure) = 0;
  virtual void depart(std::uint32_t rank, Departure departure, const PostedCounts& posted) = 0;
};

}  // namespace ctxbroker::broker
