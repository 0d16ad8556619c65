#include "broker/session.hpp"

#include <algorithm>

#include "broker/log.hpp"
#include "broker/replay.hpp"
#include "broker/services/dispatcher.hpp"

namespace ctxbroker::broker {
namespace {

using namespace std::chrono_literals;
using ipc::Clock;
using Urgency = Scheduler::Urgency;

/// How long a stream may keep launches back for replay.
constexpr Clock::duration kLongestHold = 1ms;
/// A thread that serves this many commands and never finds its ring empty is behind.
constexpr unsigned kBacklog = 48;
/// While commands keep coming: how often it looks for what is urgent, and for what is not.
constexpr unsigned kCommandsPerLook = 16;
constexpr unsigned kCommandsPerPoll = 256;
/// How often it looks at work that nobody waits for, which is how such work's faults are found.
constexpr Clock::duration kSurveyInterval = 100ms;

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
  Pace::make_thread_prompt();
  shared_.driver.bind_thread();
  pace_.count_cores();
  {
    Scheduler scheduler([this](int priority) { return create_stream(priority); }, tenant_,
                        mailbox_);
    Dispatcher dispatcher({shared_, scheduler, mailbox_, socket_, tenant_});
    FailureRef failure;
    try {
      serve(dispatcher, scheduler);
    } catch (...) {
      failure = note_failure();
    }
    wind_down(dispatcher, scheduler, failure);
    shared_.driver.flush_output();
  }
  on_end_(nullptr);
}

std::unique_ptr<DriverStream> Session::create_stream(int priority) {
  const auto worthwhile = [this] {
    return shared_.replay == Replay::kAuto ? pace_.pressed() : shared_.replay == Replay::kAlways;
  };
  const auto count = [this](std::size_t launches) { shared_.replayed_launches += launches; };
  return with_replay(shared_.driver.create_stream(tenant_.stream_priority(priority)),
                     shared_.driver, {worthwhile, count});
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
  for (unsigned served = 0, in_a_row = 0;;) {
    const State state = state_.load();  // Before the ring, so that a last command is not missed.
    if (state == State::kStopped) return;
    const std::optional<ipc::Record> record = ring_.pop();
    // After the ring, so that the command sees every wake-up that came before it.
    if (mailbox_->take_wake()) scheduler.resume();
    if (!record) {
      if (state == State::kClosed) return;
      in_a_row = 0;
      idle(scheduler);
      continue;
    }
    if (ring_.release()) mailbox_->control().client_bell.ring();
    pace_.note_command();
    dispatcher.execute(*record);
    if (++in_a_row % kBacklog == 0) pace_.note_backlog();
    if (++served % kCommandsPerLook != 0) continue;
    if (scheduler.holds_work()) scheduler.release(Clock::now() - kLongestHold);
    if (served % kCommandsPerPoll == 0 || scheduler.urgency() == Urgency::kNow) scheduler.poll();
  }
}

void Session::idle(Scheduler& scheduler) {
  const auto ready = [&] { return !ring_.empty() || mailbox_->woken() || state_ != State::kOpen; };
  bool unsurveyed = true;
  for (Clock::time_point start = Clock::now(); !ready();) {
    const bool moved = scheduler.poll();
    const Clock::time_point now = Clock::now();
    if (moved) start = now;
    scheduler.release(now - kLongestHold);
    if (now - surveyed_ >= kSurveyInterval) {
      surveyed_ = now;
      scheduler.survey();
      shared_.driver.flush_output();
      unsurveyed = scheduler.running();
      pace_.count_cores();
    }
    const Clock::duration longest = scheduler.holds_work() ? kLongestHold / 2
                                    : unsurveyed           ? kSurveyInterval
                                                           : ipc::kForever;
    pace_.wait(ready, now - start, scheduler.urgency(), longest);
  }
}

void Session::wind_down(Dispatcher& dispatcher, Scheduler& scheduler, FailureRef failure) {
  pace_.set_busy(false);
  tenant_.note_call(false);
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
      scheduler.release();
      scheduler.poll();
      if (unfinished.expired()) return;
      dispatcher.fail_orphans();
    } catch (...) {
      failure = note_failure();
      abandoned = false;
    }
    mailbox_->control().broker_bell.sleep_unless(
        [&] { return abandoned && mailbox_->woken(); },
        Pace::nap_after(Clock::now() - start, Urgency::kSometime));
  }
}

}  // namespace ctxbroker::broker
