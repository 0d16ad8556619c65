#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "broker/base/loop.hpp"
#include "broker/collectives/remote/links/message.hpp"

namespace ctxbroker::broker::remote {

/// Messages over one TCP connection, which ends when the other side falls silent. For the loop's
/// thread, which it never blocks. Its callbacks may destroy it.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  /// A failure that it throws ends the connection. The body is valid during the call.
  using OnMessage = std::function<void(const Message&)>;
  using OnEnd = std::function<void(const std::string& cause)>;

  /// Until trust(), the other side gets no heartbeats, and must send a small message in time.
  Connection(Loop& loop, ipc::Fd socket, std::chrono::milliseconds patience);

  /// Call it before the loop's next turn, and again at any time.
  void on(OnMessage on_message, OnEnd on_end);
  void trust() { trusted_ = true; }

  /// Queues the message. Never calls back.
  void send(const Message& message);

  [[nodiscard]] ipc::Endpoint local_end() const { return ipc::Endpoint::of(socket_); }

 private:
  void watch();
  void flush();
  void receive();
  void deliver();
  void tick();
  void end(const std::string& cause);

  Loop& loop_;
  ipc::Fd socket_;
  std::chrono::milliseconds patience_;
  std::chrono::milliseconds silence_{
      0};  // Counted in ticks, so that a pause of this process is not taken for the peer's silence.
  bool trusted_ = false;
  bool watching_writes_ = false;
  std::vector<std::byte> incoming_, outgoing_;
  std::size_t sent_ = 0;
  OnMessage on_message_;
  OnEnd on_end_;
  Loop::Handle ready_, ticker_;  // Null after the end.
};
using ConnectionRef = std::shared_ptr<Connection>;

}  // namespace ctxbroker::broker::remote
