#pragma once

#include <vector>

#include "broker/collectives/remote/links/link_table.hpp"

namespace ctxbroker::broker::remote {

/// Which broker each rank of a communicator has joined.
struct RankLocations {
  std::vector<BrokerContact> brokers;    ///< In the order of their keys.
  std::vector<std::uint32_t> broker_of;  ///< By rank.
  std::uint32_t self = 0;
};

/// Enrolls one broker's ranks at the rendezvous. The client retries until it is connected, and
/// opens the rendezvous' port if that address is this machine's and is free. For the loop's thread.
class RendezvousClient {
 public:
  /// on_roster() and on_refusal() are the last calls, and may destroy the RendezvousClient.
  class Observer {
   public:
    virtual ~Observer() = default;
    virtual void on_progress(const std::vector<bool>& enrolled) = 0;
    /// The other brokers will call `port`.
    virtual void on_roster(RankLocations locations, ListenerRef port) = 0;
    virtual void on_refusal(const FailureRef& failure) = 0;
  };

  RendezvousClient(Loop& loop, LinkTable& link_table, const ipc::CommJoin& join,
                   Observer& observer);

  void add(std::uint32_t rank);
  /// Has the rendezvous refuse everyone, unless its roster is on the way.
  void give_up(const FailureRef& failure);

 private:
  void call();
  void send(std::uint32_t rank);
  void hear(const Message& message);
  void retry();
  [[nodiscard]] RankLocations parse_roster(Bytes body) const;

  Loop& loop_;
  LinkTable& link_table_;
  ipc::CommJoin join_;
  Observer& observer_;
  std::vector<std::uint32_t> ranks_;
  FailureRef given_up_;
  bool answered_ = false;
  std::chrono::milliseconds delay_;
  ListenerRef rendezvous_port_, link_port_;
  ConnectionRef connection_;
  Loop::Handle timer_;
};

}  // namespace ctxbroker::broker::remote
