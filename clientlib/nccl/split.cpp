#include "clientlib/nccl/split.hpp"

#include <algorithm>
#include <vector>

#include "clientlib/core/transfer.hpp"

namespace ctxbroker::nccl {

Split::Split(const core::SessionRef& session, const std::shared_ptr<core::Communicator>& parent,
             int color, int key)
    : rank_(parent->rank()),
      size_(parent->size()),
      stream_(std::make_shared<core::Stream>(session)),
      wishes_(session, session->memory.allocate(size_ * sizeof(Wish), false)) {
  const core::Address own = wishes_.address + rank_ * sizeof(Wish);
  core::upload(*stream_, own, ipc::bytes_of(Wish{color, key, core::generate_unique_id()}));
  const core::Communicator::Pending all_gather{
      parent, {own, wishes_.address, sizeof(Wish), 0, ipc::OperationKind::kAllGather}, stream_};
  core::Communicator::post({&all_gather, 1});
}

Place Split::place() const {
  std::vector<Wish> wishes(size_);
  core::download(*stream_, std::as_writable_bytes(std::span(wishes)), wishes_.address);
  std::vector<std::uint32_t> members;
  for (std::uint32_t rank = 0; rank < size_; ++rank) {
    if (wishes[rank].color == wishes[rank_].color) members.push_back(rank);
  }
  std::ranges::stable_sort(members, {}, [&](std::uint32_t rank) { return wishes[rank].key; });
  return {wishes[members.front()].id,
          static_cast<std::uint32_t>(std::ranges::find(members, rank_) - members.begin()),
          static_cast<std::uint32_t>(members.size())};
}

}  // namespace ctxbroker::nccl
