#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "broker/base/waker.hpp"
#include "broker/driver/driver.hpp"

namespace ctxbroker::broker {

using FailureRef = std::shared_ptr<const Failure>;

/// A point that streams of any session can wait for. A mark is pending until the work before the
/// mark has been issued to the driver. Thread-safe.
class Mark {
 public:
  struct State {
    bool issued = false;
    DriverEventRef event;  ///< Once issued. Null if there is nothing to wait for.
    FailureRef stall;      ///< While pending: the failure that holds it up, if any.
  };

  /// While the mark is pending, `waker` is told of its next change.
  [[nodiscard]] State read(const std::shared_ptr<Waker>& waker = nullptr);

  void issue(DriverEventRef event) { change({.issued = true, .event = std::move(event)}); }
  /// Keeps the mark pending because of `failure`. A null `failure` ends the stall.
  void stall(FailureRef failure) { change({.stall = std::move(failure)}); }

 private:
  void change(State state);

  std::mutex mutex_;
  State state_;
  std::vector<std::shared_ptr<Waker>> wakers_;
};
using MarkRef = std::shared_ptr<Mark>;

}  // namespace ctxbroker::broker
