#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "broker/driver.hpp"

namespace ctxbroker::broker {

using FailureRef = std::shared_ptr<const Failure>;

/// Tells a scheduler's thread to look at its parked streams again. Any thread may call it, under
/// any lock.
class Waker {
 public:
  virtual ~Waker() = default;
  virtual void wake() noexcept = 0;
};

/// A point that streams of any session can wait for. It is pending until the work before it has
/// been issued to the driver. Thread-safe.
class Mark {
 public:
  struct State {
    bool issued = false;
    EventRef event;    ///< Once issued. Null if there is nothing to wait for.
    FailureRef stall;  ///< While pending: the failure that holds it up, if any.
  };

  /// While the mark is pending, `waker` is told of its next change.
  [[nodiscard]] State read(const std::shared_ptr<Waker>& waker = nullptr);

  void issue(EventRef event) { change({.issued = true, .event = std::move(event)}); }
  /// A null `failure` makes it plainly pending again.
  void stall(FailureRef failure) { change({.stall = std::move(failure)}); }

 private:
  void change(State state);

  std::mutex mutex_;
  State state_;
  std::vector<std::shared_ptr<Waker>> wakers_;
};
using MarkRef = std::shared_ptr<Mark>;

/// Names the mark of its latest record. Thread-safe.
class Event {
 public:
  Event(MarkRef mark, bool between_sessions) : shared(between_sessions), mark_(std::move(mark)) {}

  [[nodiscard]] MarkRef mark() {
    const std::lock_guard lock(mutex_);
    return mark_;
  }
  void set_mark(MarkRef mark) {
    const std::lock_guard lock(mutex_);
    mark_.swap(mark);
  }

  const bool shared;

 private:
  std::mutex mutex_;
  MarkRef mark_;
};

}  // namespace ctxbroker::broker
