#pragma once

#include <atomic>

#include "broker/scheduler.hpp"
#include "ipc/control.hpp"
#include "ipc/segment.hpp"

namespace ctxbroker::broker {

/// A session's shared memory, and the way for any thread to signal its thread or its client.
/// Others may keep it after the session has ended.
class Mailbox : public Waker, public Scheduler::Observer {
 public:
  explicit Mailbox(const ipc::Fd& memory) : segment_(memory, sizeof(ipc::Control)) {}

  [[nodiscard]] ipc::Control& control() const { return control_; }

  void wake() noexcept override;
  [[nodiscard]] bool woken() const { return woken_.load(); }
  /// Whether wake() was called since the last time.
  [[nodiscard]] bool take_wake() { return woken() && woken_.exchange(false); }

  void publish(ipc::Slot slot, std::uint64_t completed, std::uint64_t stalled) override;
  /// Only for the session's thread.
  void reply(Code code, Bytes head, Bytes tail = {});
  /// Tells the client that a queue or a communicator has changed.
  void announce();
  /// Tells the client that its session is over. Only the first call counts.
  void fail(const Failure& failure);

 private:
  ipc::Segment segment_;
  ipc::Control& control_ = *static_cast<ipc::Control*>(segment_.data());
  std::atomic<bool> woken_ = false;
  std::atomic<bool> failed_ = false;
  std::uint64_t replies_ = 0;
};

}  // namespace ctxbroker::broker
