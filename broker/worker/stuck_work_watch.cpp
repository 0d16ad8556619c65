#include "broker/worker/stuck_work_watch.hpp"

namespace ctxbroker::broker {

using namespace std::chrono_literals;

StuckWorkWatch::StuckWorkWatch(Timers& timers, const ClientInfo& client,
                               std::chrono::milliseconds timeout, OnStuck on_stuck)
    : timers_(timers), client_(client), timeout_(timeout), on_stuck_(std::move(on_stuck)) {
  if (timeout_ > 0ms) look_later();
}

void StuckWorkWatch::look_later() {
  timer_ = timers_.after(timeout_ / 8 + 1ms, [this] { look(); });
}

void StuckWorkWatch::look() {
  const ClientActivity& activity = client_.activity;
  // Kernels that end between two reports of progress do so unseen, so each of them gets the whole
  // time. In a call, all the work may have ended unseen.
  const std::uint64_t timeouts =
      activity.calling()
          ? kMostTimeouts
          : std::clamp<std::uint64_t>(activity.kernels_before_progress, 1, kMostTimeouts);
  const std::chrono::duration<double> limit = timeout_ * timeouts;
  // Work that is parked for live peers takes nothing from them, however long it waits.
  if (!activity.running() || activity.progress() != progress_) {
    progress_ = activity.progress();
    stuck_since_ = timers_.now();
  } else if (timers_.now() - stuck_since_ >= limit) {
    return on_stuck_(ipc::text(client_.describe_work(), " still ran ", limit.count(),
                               " s after its client had gone, and only a restart can end it"));
  }
  look_later();
}

}  // namespace ctxbroker::broker
