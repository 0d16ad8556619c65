#pragma once

#include <map>
#include <vector>

#include "broker/collectives/membership.hpp"

namespace ctxbroker::broker {

/// Pairs the operations that a communicator's ranks post: each rank's nth collective with the nth
/// of every other rank, and each nth send to a peer with that peer's nth receive from the sender.
/// Guarded by the communicator's mutex.
class OperationMatcher {
 public:
  struct Match {
    OperationKey key;
    OperationState& state;
    std::size_t index;  ///< Of the posting rank among the state's participants.
  };

  explicit OperationMatcher(const Membership& membership)
      : membership_(membership), posted_(membership.size()) {}

  /// Counts an operation of a local rank, and enters it and `done` in the operation's state.
  [[nodiscard]] Match post(std::uint32_t rank, const ipc::Operation& operation, MarkRef done);

  /// Adds the state if there is none.
  [[nodiscard]] OperationState& state_of(const OperationKey& key);
  /// The operations that have not been issued, and the failed ones that a rank may yet post.
  [[nodiscard]] std::map<OperationKey, OperationState>& pending() { return pending_; }

  /// The counts of a rank on another broker are known only once that rank has departed.
  [[nodiscard]] PostedCounts& posted_by(std::uint32_t rank) { return posted_[rank]; }
  [[nodiscard]] bool has_posted(const OperationKey& key, std::uint32_t rank) const;

 private:
  const Membership& membership_;
  std::vector<PostedCounts> posted_;  // By rank.
  std::map<OperationKey, OperationState> pending_;
};

}  // namespace ctxbroker::broker
