#pragma once

#include <vector>

#include "broker/links/switchboard.hpp"

namespace ctxbroker::broker::links {

/// Which broker each rank of a communicator has joined.
struct Placement {
  std::vector<Member> brokers;           ///< In the order of their keys.
  std::vector<std::uint32_t> broker_of;  ///< By rank.
  std::uint32_t self = 0;
};

/// One broker's call to the rendezvous. It tries until it gets through, and opens the rendezvous'
/// port itself if it can. For the loop's thread.
class Enrollment {
 public:
  /// The last two end the enrollment, and may destroy it.
  class Observer {
   public:
    virtual ~Observer() = default;
    virtual void on_progress(const std::vector<bool>& enrolled) = 0;
    /// The other brokers will call `port`.
    virtual void on_roster(Placement placement, ListenerRef port) = 0;
    virtual void on_refusal(const FailureRef& failure) = 0;
  };

  Enrollment(Loop& loop, Switchboard& switchboard, const ipc::CommJoin& join, Observer& observer);

  void add(std::uint32_t rank);
  /// Has the rendezvous refuse everyone, unless its roster is on the way.
  void give_up(const FailureRef& failure);

 private:
  void call();
  void send(std::uint32_t rank);
  void hear(const Message& message);
  void retry();
  [[nodiscard]] Placement parse_roster(Bytes body) const;

  Loop& loop_;
  Switchboard& switchboard_;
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

}  // namespace ctxbroker::broker::links
