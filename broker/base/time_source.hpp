// Where the worker's timeouts get the time from, so that a test can move the time itself.
#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "ipc/wake.hpp"

namespace ctxbroker::broker {

/// Gives the steady clock's time, unless a subclass gives another. Thread-safe.
class TimeSource {
 public:
  virtual ~TimeSource() = default;
  [[nodiscard]] virtual ipc::Clock::time_point now() const { return ipc::Clock::now(); }
};

inline const TimeSource kSteadyTime{};

/// A time source that also runs callbacks later, on the thread of an event loop.
class Timers : public TimeSource {
 public:
  /// Destroying a handle cancels its callback. The callback may destroy its own handle.
  using Handle = std::shared_ptr<void>;
  using Callback = std::function<void()>;

  /// Runs `callback` once.
  [[nodiscard]] virtual Handle after(std::chrono::milliseconds delay, Callback callback) = 0;
};

}  // namespace ctxbroker::broker
