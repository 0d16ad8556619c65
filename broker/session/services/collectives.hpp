#pragma once

#include "broker/session/services/memory.hpp"
#include "broker/session/services/service.hpp"

namespace ctxbroker::broker {

/// The ranks that a session has in communicators.
class CollectiveService {
 public:
  /// How long dead ranks may wait for each other.
  static constexpr std::chrono::seconds kDeadRankGrace{2};

  CollectiveService(const SessionContext& context, MemoryService& memory)
      : context_(context), memory_(memory) {}

  ipc::Done serve(const ipc::CommJoin& command, Bytes libraries);
  WithTail<ipc::CommStatus::Reply> serve(const ipc::CommStatus& command);
  ipc::Endpoint serve(const ipc::CommLocate& command);
  ipc::Done serve(const ipc::CommAbort& command);
  void serve(const ipc::CommLeave& command);
  void serve(const ipc::CommPost& command);

  /// The client is gone.
  void depart_from_all();
  /// Call now and then after depart_from_all(), for as long as streams stay parked.
  void fail_operations_of_dead_ranks();

 private:
  struct JoinedRank {
    std::shared_ptr<Communicator> communicator;
    std::uint32_t rank;
  };

  [[nodiscard]] std::shared_ptr<Communicator> create(const ipc::CommJoin& command, Bytes libraries);
  void post_group(const std::vector<ipc::CommPost>& group);

  SessionContext context_;
  MemoryService& memory_;
  ObjectTable<JoinedRank> ranks_{"communicators"};
  std::vector<JoinedRank> departed_;  // Perhaps with operations still to run.
  std::vector<ipc::CommPost> group_;
};

}  // namespace ctxbroker::broker
