#pragma once

#include <map>
#include <memory>

#include "broker/collectives/remote/links/connection.hpp"

namespace ctxbroker::broker::remote {

/// A port that is open for as long as something holds this.
struct Listener {
  ipc::Fd socket;
  ipc::Endpoint endpoint;
  Loop::Handle accepting;
};
using ListenerRef = std::shared_ptr<Listener>;

/// A broker's ports, and its links to other brokers. For the loop's thread.
///
/// A link is two connections: each broker dials the one that it sends on. It serves all the
/// communicators that the two share, and stays until either connection ends.
class LinkTable {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    /// Whether a connection that starts with this secret may stay.
    [[nodiscard]] virtual bool knows(const ipc::Token& secret) const = 0;
    /// Takes over a connection that starts with kEnroll.
    virtual void on_enrollment(const ConnectionRef& guest, const Message& first,
                               ListenerRef port) = 0;
    /// A failure that this throws ends the link.
    virtual void on_message(const BrokerKey& from, const Message& message) = 0;
    virtual void on_loss(const BrokerKey& broker, const std::string& cause) = 0;
  };

  LinkTable(Loop& loop, Owner& owner, std::chrono::milliseconds patience)
      : loop_(loop), owner_(owner), patience_(patience) {}

  [[nodiscard]] const BrokerKey& key() const { return key_; }

  /// The listener that is already open at `endpoint`, or a new one. Null if the address is not this
  /// machine's or is taken. Port 0 stands for one port of the kernel's choice.
  [[nodiscard]] ListenerRef listen(const ipc::Endpoint& endpoint);
  /// A trusted connection. Throws if it fails at once.
  [[nodiscard]] ConnectionRef dial(const ipc::Endpoint& endpoint);

  /// Dials the broker, which must know `secret`, unless there is a link. Throws as dial() does.
  void link(const BrokerContact& broker, const ipc::Token& secret);
  /// Does nothing without a link.
  void send(const BrokerKey& to, const Message& message);

 private:
  struct Link {
    ConnectionRef outgoing, incoming;
  };

  void watch(const ListenerRef& listener);
  void accept(const ListenerRef& listener);
  void admit(const ConnectionRef& stranger, const Message& first, const ListenerRef& listener);
  void lose(BrokerKey broker, const std::string& cause);

  Loop& loop_;
  Owner& owner_;
  std::chrono::milliseconds patience_;
  BrokerKey key_ = ipc::random_token();
  std::map<ipc::Endpoint, std::weak_ptr<Listener>> listeners_;
  std::map<Connection*, ConnectionRef> strangers_;
  std::map<BrokerKey, Link> links_;
};

}  // namespace ctxbroker::broker::remote
