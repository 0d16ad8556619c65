#include "broker/session.hpp"

#include <sched.h>
#include <sys/prctl.h>

#include <algorithm>

#include "broker/log.hpp"
#include "broker/services/dispatcher.hpp"

namespace ctxbroker::broker {
namespace {

using namespace std::chrono_literals;
using ipc::Clock;
using Urgency = Scheduler::Urgency;

/// How long a thread stays awake for the next command, and for work that a client waits for.
constexpr Clock::duration kSpinForCommands = 200us;
constexpr Clock::duration kSpinForWork = 2ms;
/// How often it looks at work that nobody waits for, which is how such work's faults are found.
constexpr Clock::duration kSurveyInterval = 100ms;

int usable_cores() {
  cpu_set_t set;
  return sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : 1;
}

/// The naps grow with the wait, so they add a fixed share to its length.
Clock::duration nap_after(Clock::duration waited, Urgency urgency) {
  if (urgency == Urgency::kNow) return std::clamp<Clock::duration>(waited / 16, 20us, 1ms);
  return std::clamp<Clock::duration>(waited / 4, 200us, 20ms);
}

}  // namespace

Session::Session(Shared& shared, const ipc::Socket& socket, Tenant& tenant, OnEnd on_end)
    : shared_(shared),
      socket_(socket),
      tenant_(tenant),
      on_end_(std::move(on_end)),
      mailbox_(tenant.mailbox()),
      ring_(mailbox_->control().ring),
      thread_([this] { run(); }) {}

void Session::close() { change_state(State::kClosed); }

void Session::stop(const Failure& reason) {
  mailbox_->fail(reason);
  change_state(State::kStopped);
}

void Session::change_state(State state) {
  state_ = std::max(state_.load(), state);
  mailbox_->control().broker_bell.ring_always();
}

void Session::run() {
  prctl(PR_SET_TIMERSLACK, 1000);  // The default would add 50 µs to each nap.
  shared_.driver.bind_thread();
  ++shared_.awake_threads;
  {
    const auto create_stream = [this](int priority) {
      return shared_.driver.create_stream(tenant_.stream_priority(priority));
    };
    Scheduler scheduler(create_stream, tenant_, mailbox_);
    Dispatcher dispatcher({shared_, scheduler, mailbox_, socket_, tenant_});
    FailureRef failure;
    try {
      serve(dispatcher, scheduler);
    } catch (...) {
      failure = note_failure();
    }
    wind_down(dispatcher, scheduler, failure);
  }
  --shared_.awake_threads;
  on_end_(nullptr);
}

FailureRef Session::note_failure() {
  auto failure = std::make_shared<const Failure>(Failure::current());
  if (ipc::is_device_fault(failure->code())) {
    shared_.driver.flush_output();
    on_end_(failure);
    for (;;) pause();  // The supervisor is about to end the process.
  }
  log(Severity::kWarning, tenant_.name(), " failed: ", failure->what());
  mailbox_->fail(Failure(failure->code(), "the broker ended this session: ", failure->what()));
  return std::make_shared<const Failure>(Code::kPeerFailed, tenant_.name(),
                                         " failed: ", failure->what());
}

void Session::serve(Dispatcher& dispatcher, Scheduler& scheduler) {
  for (unsigned served = 0;;) {
    const State state = state_.load();  // Before the ring, so that a last command is not missed.
    if (state == State::kStopped) return;
    const std::optional<ipc::Record> record = ring_.pop();
    // After the ring, so that the command sees every wake-up that came before it.
    if (mailbox_->take_wake()) scheduler.resume();
    if (!record) {
      if (state == State::kClosed) return;
      idle(scheduler);
      continue;
    }
    if (ring_.release()) mailbox_->control().client_bell.ring();
    dispatcher.execute(*record);
    if (++served % 16 == 0 && (served % 256 == 0 || scheduler.urgency() == Urgency::kNow)) {
      scheduler.poll();
    }
  }
}

template <class Ready>
void Session::sleep_unless(const Ready& ready, Clock::duration timeout) {
  ipc::Bell& bell = mailbox_->control().broker_bell;
  --shared_.awake_threads;
  bell.sleep_unless(ready, timeout);
  bell.disarm();
  ++shared_.awake_threads;
}

void Session::idle(Scheduler& scheduler) {
  static const int cores = usable_cores();
  const auto ready = [&] { return !ring_.empty() || mailbox_->woken() || state_ != State::kOpen; };
  // Each awake thread has a client that needs a core too.
  if (const bool spare = 2 * shared_.awake_threads <= cores; spare != may_spin_) {
    may_spin_ = spare;
    mailbox_->control().may_spin.store(spare ? 1 : 0, std::memory_order_relaxed);
  }
  for (Clock::time_point start = Clock::now(); !ready();) {
    const bool moved = scheduler.poll();
    const Clock::time_point now = Clock::now();
    if (moved) start = now;
    if (now - surveyed_ >= kSurveyInterval) {
      surveyed_ = now;
      scheduler.survey();
    }
    const Urgency urgency = scheduler.urgency();
    const Clock::duration waited = now - start;
    if (may_spin_ && urgency == Urgency::kNow && waited < kSpinForWork) {
      if (waited > 20us) sched_yield();
    } else if (may_spin_ && waited < kSpinForCommands) {
      ipc::spin_until(ready, kSpinForCommands);
    } else if (urgency != Urgency::kNever) {
      sleep_unless(ready, nap_after(waited, urgency));
    } else {
      sleep_unless(ready, scheduler.running() ? kSurveyInterval : ipc::kForever);
    }
  }
}

void Session::wind_down(Dispatcher& dispatcher, Scheduler& scheduler, FailureRef failure) {
  dispatcher.part();
  const Clock::time_point start = Clock::now();
  std::weak_ptr<const void> unfinished;
  for (bool abandoned = false;;) {
    try {
      if (!abandoned) {
        const Lease all_work = std::make_shared<int>();
        unfinished = all_work;
        scheduler.abandon(failure);
        scheduler.retire(all_work);
        abandoned = true;
      }
      if (mailbox_->take_wake()) scheduler.resume();
      scheduler.poll();
      if (unfinished.expired()) return;
      dispatcher.fail_orphans();
    } catch (...) {
      failure = note_failure();
      abandoned = false;
    }
    sleep_unless([&] { return abandoned && mailbox_->woken(); },
                 nap_after(Clock::now() - start, Urgency::kSometime));
  }
}

}  // namespace ctxbroker::broker

#ifdef __SANITIZE_THREAD__
// After a device fault the broker exits with threads that it has not joined, on purpose.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_options() {
  return "report_thread_leaks=0";
}
#endif
