#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "broker/session/client_info.hpp"

namespace ctxbroker::broker {

/// Watches the work that a dead client has left, and reports it if it is stuck on the GPU. For the
/// thread of `timers`.
class StuckWorkWatch {
 public:
  using OnStuck = std::function<void(const std::string& cause)>;

  static constexpr std::uint64_t kMostTimeouts = 10;

  /// Calls `on_stuck` once, when the client has had running work and no progress for so long that
  /// one kernel must have run for `timeout`, or for kMostTimeouts times as long. A `timeout` of 0
  /// means never. `client` must outlive the watch.
  StuckWorkWatch(Timers& timers, const ClientInfo& client, std::chrono::milliseconds timeout,
                 OnStuck on_stuck);
  StuckWorkWatch(const StuckWorkWatch&) = delete;

 private:
  void look_later();
  void look();

  Timers& timers_;
  const ClientInfo& client_;
  std::chrono::milliseconds timeout_;
  OnStuck on_stuck_;
  std::uint64_t progress_ = client_.activity.progress();
  ipc::Clock::time_point stuck_since_ = timers_.now();
  Timers::Handle timer_;
};

}  // namespace ctxbroker::broker
