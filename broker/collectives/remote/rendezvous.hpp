#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "broker/collectives/remote/links/link_table.hpp"

namespace ctxbroker::broker::remote {

/// Where the brokers of one communicator learn which ranks each has. It runs in the broker that
/// listens at the address in the id. For the loop's thread.
class Rendezvous {
 public:
  /// `on_over` may destroy the rendezvous. That call comes some seconds after the roster or the
  /// refusal has been sent, so that a late broker still hears the outcome.
  Rendezvous(Loop& loop, const ipc::Token& secret, ListenerRef port, Loop::Callback on_over)
      : loop_(loop), secret_(secret), port_(std::move(port)), on_over_(std::move(on_over)) {}

  /// Throws kProtocol for a bad first message.
  void welcome(const ConnectionRef& connection, const Message& first);

 private:
  struct Guest {
    ConnectionRef connection;
    BrokerContact contact;
  };

  void hear(const BrokerKey& from, const Message& message);
  void enroll(const BrokerKey& from, const Enroll& request);
  void lose(const BrokerKey& guest, const std::string& cause);
  void send_progress();
  void send_roster();
  void refuse(const Failure& failure);
  void finish(Kind kind, Bytes body);

  Loop& loop_;
  ipc::Token secret_;
  ListenerRef port_;
  Loop::Callback on_over_;
  std::map<BrokerKey, Guest> guests_;
  std::vector<std::optional<BrokerKey>> ranks_;
  std::size_t enrolled_ = 0;
  bool finished_ = false;
  std::optional<Failure> failure_;
  Loop::Handle timer_;
};

}  // namespace ctxbroker::broker::remote
