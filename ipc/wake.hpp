// Sleeping and waking across processes, with no lock that a killed process could leave held.
#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdint>

namespace ctxbroker::ipc {

using Clock = std::chrono::steady_clock;
inline constexpr Clock::duration kForever = Clock::duration::max();

/// Wakes the threads that wait for a condition in shared memory. While none sleeps, it costs no
/// system call.
///
/// The condition must be stored and loaded with seq_cst, as `armed_` is. Then either the sleeper
/// sees the condition, or ring() sees the sleeper.
class Bell {
 public:
  /// Call after making a condition true.
  void ring() noexcept {
    if (armed_.load() != 0) ring_always();
  }

  /// As ring(), but lets a dozing sleeper doze on.
  void nudge() noexcept {
    if (armed_.load() == kAsleep) ring_always();
  }

  /// As ring(), but also mends the state left by a ringer that was killed halfway.
  void ring_always() noexcept;

  /// Sleeps unless `ready()`, for at most `timeout`. May return early. Only the one sleeper of a
  /// bell may doze.
  template <class Ready>
  void sleep_unless(const Ready& ready, Clock::duration timeout, bool doze = false) {
    // A ring that disarms the bell after the next line also moves `rings_` on, ending the sleep.
    const std::uint32_t seen = rings_.load();
    armed_.store(doze ? kDozing : kAsleep);
    if (!ready()) sleep(seen, timeout);
  }

  /// For a bell with one sleeper, once it is awake: spares the next ring() its system call.
  void disarm() noexcept { armed_.store(0, std::memory_order_relaxed); }

 private:
  static constexpr std::uint32_t kAsleep = 1, kDozing = 2;

  void sleep(std::uint32_t seen, Clock::duration timeout) noexcept;

  std::atomic<std::uint32_t> rings_;
  std::atomic<std::uint32_t> armed_;
};

/// Polls `ready` for about `limit`. Returns whether it came true.
template <class Ready>
bool spin_until(const Ready& ready, Clock::duration limit) {
  for (Clock::time_point start;;) {
    for (int i = 0; i < 64; ++i) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
    const Clock::time_point now = Clock::now();
    if (start == Clock::time_point()) start = now;
    if (now - start >= limit) return false;
    // The other side may be waiting for this very core.
    if (now - start > std::chrono::microseconds(10)) sched_yield();
  }
}

}  // namespace ctxbroker::ipc
