#pragma once

#include "broker/session/services/driver_variables.hpp"
#include "broker/session/services/memory.hpp"
#include "broker/session/services/service.hpp"

namespace ctxbroker::broker {

/// The ranks that a session has in communicators.
class CollectiveService {
 public:
  /// How long dead ranks may wait for each other.
  static constexpr std::chrono::seconds kDeadRankGrace{2};
  /// Bits in the state of a CommJoin's entry.
  enum Joined : std::uint32_t {
    kComplete = 1,
    kHit = 2,  ///< A fault has dropped work of the rank, so it is out of step with the others.
  };
  /// The outcome of a CommPost: the communicator's token.
  using PostOutcome = ipc::Token;

  CollectiveService(const SessionContext& context, MemoryService& memory,
                    DriverVariables& variables)
      : context_(context), memory_(memory), variables_(variables) {}

  ipc::Done serve(const ipc::CommJoin& command, Bytes libraries);
  WithTail<ipc::CommStatus::Reply> serve(const ipc::CommStatus& command);
  ipc::Endpoint serve(const ipc::CommLocate& command);
  ipc::Done serve(const ipc::CommAbort& command);
  void serve(const ipc::CommLeave& command);
  void serve(const ipc::CommPost& command);

  /// In a replay, for an operation that the last worker has issued or dropped.
  void restore_finished(const ipc::CommPost& command);
  /// How many operations on this stream, or on any, wait for the end of their group.
  [[nodiscard]] std::size_t unposted(std::optional<ipc::Slot> slot = std::nullopt) const;
  /// Call once every session has been replayed.
  void end_replay();

  /// The client is gone.
  void depart_from_all();
  /// Call now and then after depart_from_all(), for as long as streams stay parked.
  void fail_operations_of_dead_ranks();

 private:
  struct JoinedRank {
    std::shared_ptr<Communicator> communicator;
    std::uint32_t rank;
    ipc::Token token;
    Lease obstacle;
    EntryRef entry;
    MarkRef hit;  // After kHit, all its operations wait for this, which stalls until an abort.
  };
  struct Unposted {
    ipc::CommPost command;
    EntryRef entry;  // Null if it is not to run.
  };

  [[nodiscard]] std::shared_ptr<Communicator> create(const ipc::CommJoin& command, Bytes libraries);
  [[nodiscard]] JoinedRank& rank_of(ipc::Id comm);
  void add_to_group(const ipc::CommPost& command, const EntryRef& entry, bool runs);
  void end_group(const EntryRef& last);
  static void note_hit(JoinedRank& joined);
  void note_complete(JoinedRank& joined);
  void post_group(std::vector<Unposted> group);

  SessionContext context_;
  SessionJournal& journal_ = context_.journal;
  MemoryService& memory_;
  DriverVariables& variables_;
  ObjectTable<JoinedRank> ranks_{"communicators"};
  std::vector<JoinedRank> departed_;  // Perhaps with operations still to run.
  std::vector<Unposted> group_;
};

}  // namespace ctxbroker::broker
