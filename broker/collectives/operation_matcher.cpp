#include "broker/collectives/operation_matcher.hpp"

#include <algorithm>

namespace ctxbroker::broker {
namespace {

std::uint64_t count_for(const std::map<std::uint32_t, std::uint64_t>& counts, std::uint32_t peer) {
  const auto found = counts.find(peer);
  return found == counts.end() ? 0 : found->second;
}

}  // namespace

OperationMatcher::Match OperationMatcher::post(std::uint32_t rank, const ipc::Operation& operation,
                                               MarkRef done) {
  PostedCounts& posted = posted_[rank];
  const std::uint32_t peer = operation.peer;
  const bool sends = operation.kind == ipc::OperationKind::kSend;
  const bool receives = operation.kind == ipc::OperationKind::kReceive;
  const OperationKey key = sends      ? OperationKey{rank, peer, ++posted.sends[peer]}
                           : receives ? OperationKey{peer, rank, ++posted.receives[peer]}
                                      : OperationKey{.sequence = ++posted.collectives};
  OperationState& state = state_of(key);
  const std::vector<std::uint32_t>& local = membership_.local_ranks();
  const std::size_t index =
      sends      ? 0
      : receives ? state.participants.size() - 1
                 : static_cast<std::size_t>(std::ranges::lower_bound(local, rank) - local.begin());

  Participant& participant = state.participants[index];
  participant.operation = operation;
  participant.done = std::move(done);
  if (state.first_posted == nullptr) state.first_posted = &participant;
  return {key, state, index};
}

OperationState& OperationMatcher::state_of(const OperationKey& key) {
  OperationState& state = pending_[key];
  if (!state.participants.empty()) return state;
  if (key.is_collective()) {
    state.participants.reserve(membership_.local_ranks().size());
    for (const std::uint32_t rank : membership_.local_ranks()) state.participants.push_back({rank});
    return state;
  }
  for (const std::uint32_t rank : {key.source, key.destination}) {
    if (membership_.is_local(rank)) state.participants.push_back({rank});
  }
  return state;
}

bool OperationMatcher::has_posted(const OperationKey& key, std::uint32_t rank) const {
  const PostedCounts& posted = posted_[rank];
  if (key.is_collective()) return posted.collectives >= key.sequence;
  return (rank != key.source || count_for(posted.sends, key.destination) >= key.sequence) &&
         (rank != key.destination || count_for(posted.receives, key.source) >= key.sequence);
}

}  // namespace ctxbroker::broker
