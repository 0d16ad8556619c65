#pragma once

#include <atomic>

#include "broker/base/client_notifier.hpp"
#include "broker/streams/stream_sequencer.hpp"
#include "ipc/control.hpp"
#include "ipc/segment.hpp"

namespace ctxbroker::broker {

/// Writes the broker's side of a session's ipc::Control: replies, progress, and the reason for the
/// session's end. Any thread can also use it to wake the session's thread or the client, even after
/// the session has ended.
class ControlWriter : public Waker, public StreamSequencer::Observer, public ClientNotifier {
 public:
  explicit ControlWriter(const ipc::Fd& memory) : segment_(memory, sizeof(ipc::Control)) {}

  [[nodiscard]] ipc::Control& control() const { return control_; }

  void wake() noexcept override;
  [[nodiscard]] bool woken() const { return woken_.load(); }
  /// Whether wake() has been called since the last take_wake().
  [[nodiscard]] bool take_wake() { return woken() && woken_.exchange(false); }

  void publish(ipc::Slot slot, std::uint64_t completed, std::uint64_t stalled) override;
  /// Only for the session's thread. The client sees the reply once it has been published.
  void write_reply(Code code, Bytes head, Bytes tail = {});
  void publish_replies(std::uint64_t count);
  /// Passes on what kernels have printed. Only for the session's thread.
  void print(std::string_view text);
  void notify_client() override;
  /// Has a client that waits print this line. One thread at a time may call it.
  void tell_user(std::string_view line);
  /// Tells the client that its session is over. Only the first call counts.
  void fail(const Failure& failure);

 private:
  ipc::Segment segment_;
  ipc::Control& control_ = *static_cast<ipc::Control*>(segment_.data());
  std::atomic<bool> woken_ = false;
  std::atomic<bool> failed_ = false;
  std::uint64_t unprinted_ = 0;  // Bytes that found no room, of which the client has not been told.
};

}  // namespace ctxbroker::broker
