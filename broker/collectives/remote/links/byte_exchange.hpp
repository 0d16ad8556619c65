#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <span>
#include <vector>

#include "broker/streams/mark.hpp"

namespace ctxbroker::broker::remote {

/// Byte streams to the other brokers of a communicator, for RemoteExecutor's tasks. Brokers are
/// numbered as in the roster. Thread-safe.
class ByteExchange {
 public:
  using Transmit = std::function<void(std::uint32_t to, std::vector<std::byte> piece)>;

  ByteExchange(std::uint32_t self, std::uint32_t size, Transmit transmit)
      : self_(self), transmit_(std::move(transmit)), inboxes_(size) {}

  [[nodiscard]] std::uint32_t self() const { return self_; }
  [[nodiscard]] std::uint32_t size() const { return static_cast<std::uint32_t>(inboxes_.size()); }

  /// Does not wait.
  void send(std::uint32_t to, Bytes bytes);
  /// To every other broker.
  void send_to_all(Bytes bytes);
  /// Waits until it can fill `bytes`. Throws as check() does.
  void receive(std::uint32_t from, std::span<std::byte> bytes);
  template <class T>
  [[nodiscard]] T receive(std::uint32_t from) {
    T value{};
    receive(from, std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }
  /// Throws the cause once cut() has been called.
  void check();

  void deliver(std::uint32_t from, Bytes piece);
  /// Only the first cause counts.
  void cut(const FailureRef& cause);

 private:
  struct Inbox {
    std::deque<std::vector<std::byte>> pieces;
    std::size_t taken = 0;  // Of the first piece.
  };

  std::uint32_t self_;
  Transmit transmit_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Inbox> inboxes_;
  FailureRef cut_;
};

}  // namespace ctxbroker::broker::remote
