// Which work may start while a call waits for the GPU to drain. No threads, and no clock.
#pragma once

#include <algorithm>
#include <chrono>

#include "ipc/wake.hpp"

namespace ctxbroker::broker {

using Duration = ipc::Clock::duration;
using Time = ipc::Clock::time_point;

/// Work that ends within this time is held only for the last moment before a call.
inline constexpr Duration kQuickWork = std::chrono::milliseconds(3);

enum class DrainPhase {
  kOpen,      ///< No call waits.
  kSlowHeld,  ///< Work that would outlast what runs already is held.
  kAllHeld,   ///< Only quick work still runs, or the call itself.
};

/// The next command of a stream.
struct Candidate {
  Duration cost;     ///< How long it is expected to run.
  Duration backlog;  ///< How long the stream's issued work is expected to run still.
  Time held_since;   ///< When the policy first refused it. Time::max() if it has not.
};

struct DrainPolicy {
  /// The longest that a stream stays held after a load, in case that more follow.
  static constexpr Duration kLongestPause = std::chrono::seconds(2);

  DrainPhase phase = DrainPhase::kOpen;
  Duration longest{};   ///< What the slowest stream is expected to run for, or has run for.
  Duration patience{};  ///< A hold expires after this, as running work may wait for the held work.
  Time waiting_since;   ///< Of the call that is next.
  Time last_load;       ///< When the last load ended, unless it was the candidate's own session's.

  [[nodiscard]] bool admits(const Candidate& next, Time now) const {
    if (phase == DrainPhase::kAllHeld) return false;
    const Time held_since = std::min(next.held_since, now);
    // After a load, slow work waits for further ones for as long as it would delay them. It keeps a
    // fifth of its time even if they never stop.
    const Duration pause = std::min(next.cost, kLongestPause);
    if (now - held_since >= std::max(4 * pause, patience)) return true;
    if (next.cost > kQuickWork && now < last_load + pause) return now - held_since >= 4 * pause;
    return phase == DrainPhase::kOpen ||
           next.backlog + next.cost <= std::max(kQuickWork, longest / 2) ||
           now - std::max(held_since, waiting_since) >= patience;
  }
};

}  // namespace ctxbroker::broker
