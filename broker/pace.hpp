#pragma once

#include <atomic>

#include "broker/mailbox.hpp"
#include "broker/scheduler.hpp"

namespace ctxbroker::broker {

/// Decides how a session's thread waits: whether it spins, dozes or sleeps. That depends on how
/// many sessions are busy, as each has a client that needs a core too.
class Pace {
 public:
  /// `busy_sessions` is the broker's count, which this keeps for its own session.
  Pace(std::atomic<int>& busy_sessions, Mailbox& mailbox)
      : busy_sessions_(busy_sessions), bell_(mailbox.control().broker_bell), mailbox_(mailbox) {}
  Pace(const Pace&) = delete;
  ~Pace() { set_busy(false); }

  /// Asks the kernel to wake the calling thread on time.
  static void make_thread_prompt();

  /// Call when a command has come.
  void note_command() { set_busy(true); }
  /// Call when the commands come faster than the thread can serve them.
  void note_backlog() { behind_until_ = ipc::Clock::now() + std::chrono::milliseconds(500); }
  /// Whether the thread's time is scarce: it has been behind lately, or cores are short.
  [[nodiscard]] bool pressed() const {
    return 2 * busy_sessions_.load(std::memory_order_relaxed) > std::max(cores_, 2) ||
           ipc::Clock::now() < behind_until_;
  }
  /// The set of cores that the process may use can change.
  void count_cores();

  /// Waits a while, or until `ready()`. Nothing has happened for `waited`. It returns by `longest`,
  /// and soon enough for a scheduler of this urgency.
  template <class Ready>
  void wait(const Ready& ready, ipc::Clock::duration waited, Scheduler::Urgency urgency,
            ipc::Clock::duration longest) {
    const Plan plan = choose(waited, urgency);
    const ipc::Clock::duration time = std::min(plan.time, longest);
    switch (plan.way) {
      case Way::kPoll:
        return;
      case Way::kYield:
        return void(sched_yield());
      case Way::kSpin:
        return void(ipc::spin_until(ready, time));
      default:
        bell_.sleep_unless(ready, time, plan.way == Way::kDoze);
        bell_.disarm();
    }
  }

  /// The naps grow with the wait, so they add a fixed share to its length.
  [[nodiscard]] static ipc::Clock::duration nap_after(ipc::Clock::duration waited,
                                                      Scheduler::Urgency urgency);
  void set_busy(bool busy) {
    if (busy != busy_) busy_sessions_ += busy ? 1 : -1;
    busy_ = busy;
  }

 private:
  enum class Way { kPoll, kYield, kSpin, kDoze, kSleep };
  struct Plan {
    Way way;
    ipc::Clock::duration time;
  };

  [[nodiscard]] Plan choose(ipc::Clock::duration waited, Scheduler::Urgency urgency);

  std::atomic<int>& busy_sessions_;
  ipc::Bell& bell_;
  Mailbox& mailbox_;
  ipc::Clock::time_point behind_until_;
  int cores_ = 1;
  bool busy_ = false;
  bool spare_cores_ = false;
};

}  // namespace ctxbroker::broker
