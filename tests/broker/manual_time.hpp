#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "broker/base/time_source.hpp"

namespace ctxbroker::test {

/// Time that stands still until the test moves it.
class ManualTime : public broker::Timers {
 public:
  using Clock = ipc::Clock;

  [[nodiscard]] Clock::time_point now() const override {
    ++readings_;
    return now_;
  }

  [[nodiscard]] Handle after(std::chrono::milliseconds delay, Callback callback) override {
    auto timer = std::make_shared<Callback>(std::move(callback));
    const std::lock_guard lock(mutex_);
    timers_.emplace(now_.load() + delay, timer);
    return timer;
  }

  /// Runs the timers that come due, in their order, on the calling thread.
  void advance(Clock::duration time) {
    const Clock::time_point end = now_.load() + time;
    for (std::unique_lock lock(mutex_); !timers_.empty() && timers_.begin()->first <= end;) {
      const auto due = timers_.extract(timers_.begin());
      now_ = due.key();
      lock.unlock();
      if (const auto timer = due.mapped().lock()) (*timer)();
      lock.lock();
    }
    now_ = end;
  }

  /// How often now() has been called.
  [[nodiscard]] unsigned readings() const { return readings_; }

 private:
  std::atomic<Clock::time_point> now_ = Clock::time_point();
  mutable std::atomic<unsigned> readings_ = 0;
  std::mutex mutex_;
  std::multimap<Clock::time_point, std::weak_ptr<Callback>> timers_;
};

}  // namespace ctxbroker::test
