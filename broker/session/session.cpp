#include "broker/session/session.hpp"

#include <algorithm>
#include <utility>

#include "broker/base/host_memory.hpp"
#include "broker/base/log.hpp"
#include "broker/session/dispatcher.hpp"
#include "broker/streams/replay.hpp"

namespace ctxbroker::broker {
namespace {

using namespace std::chrono_literals;
using ipc::Clock;
using Urgency = StreamSequencer::Urgency;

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

Session::Session(WorkerState& worker, const ipc::Socket& socket, ClientInfo& client, OnEnd on_end)
    : worker_(worker),
      socket_(socket),
      client_(client),
      on_end_(std::move(on_end)),
      control_writer_(client.control_writer),
      ring_(control_writer_->control().ring),
      thread_([this] { run(); }) {}

void Session::close() { change_state(State::kClosed); }

void Session::stop(const Failure& reason) {
  control_writer_->fail(reason);
  change_state(State::kStopped);
}

void Session::change_state(State state) {
  state_ = std::max(state_.load(), state);
  control_writer_->control().broker_bell.ring_always();
}

void Session::run() {
  WaitPolicy::make_thread_prompt();
  worker_.driver.bind_thread();
  wait_policy_.count_cores();
  {
    StreamSequencer sequencer([this](int priority) { return create_stream(priority); }, client_,
                              control_writer_, client_.work, worker_.time);
    Dispatcher dispatcher({worker_, sequencer, control_writer_, socket_, client_});
    FailureRef failure;
    try {
      serve(dispatcher, sequencer);
    } catch (...) {
      failure = note_failure();
    }
    wind_down(dispatcher, sequencer, failure);
    worker_.driver.flush_output();
  }
  return_free_host_memory();
  on_end_(nullptr);
}

std::unique_ptr<DriverStream> Session::create_stream(int priority) {
  Lease room = worker_.growth.try_take({.queues = 1});
  if (std::exchange(lacks_stream_, !room) || !room)
    client_.note_obstacle(room ? "" : worker_.growth.obstacle());
  if (!room) return nullptr;
  const auto worthwhile = [this] {
    return worker_.replay == ReplayMode::kAuto ? wait_policy_.pressed()
                                               : worker_.replay == ReplayMode::kAlways;
  };
  const auto count = [this](std::size_t launches) { worker_.replayed_launches += launches; };
  const auto take_room = [this](PoolUse use) { return worker_.growth.try_take(use, true); };
  std::unique_ptr<DriverStream> stream =
      with_replay(worker_.driver.create_stream(client_.terms.stream_priority(priority)),
                  worker_.driver, worker_.time, {worthwhile, count, take_room});
  stream->room = std::move(room);
  return stream;
}

FailureRef Session::note_failure() {
  auto failure = std::make_shared<const Failure>(Failure::current());
  if (ipc::is_device_fault(failure->code())) {
    worker_.driver.flush_output();
    on_end_(failure);
    for (;;) pause();  // The supervisor is about to end the process.
  }
  log(Severity::kWarning, client_.name(), " failed: ", failure->what());
  control_writer_->fail(
      Failure(failure->code(), "the broker ended this session: ", failure->what()));
  return std::make_shared<const Failure>(Code::kPeerFailed, client_.name(),
                                         " failed: ", failure->what());
}

void Session::serve(Dispatcher& dispatcher, StreamSequencer& sequencer) {
  for (unsigned served = 0, in_a_row = 0;;) {
    const State state = state_.load();  // Before the ring, so that a last command is not missed.
    if (state == State::kStopped) return;
    const std::optional<ipc::Record> record = ring_.pop();
    // After the ring, so that the command sees every wake-up that came before it.
    if (control_writer_->take_wake()) {
      sequencer.resume();
      dispatcher.finish_call();
    }
    if (!record) {
      if (state == State::kClosed) return;
      in_a_row = 0;
      idle(sequencer);
      continue;
    }
    if (ring_.publish_consumed()) control_writer_->control().client_bell.ring();
    wait_policy_.note_command();
    if (static_cast<ipc::Opcode>(record->opcode) == ipc::Opcode::kWatch)
      wait_policy_.note_client_waits();
    dispatcher.execute(*record);
    if (++in_a_row % kBacklog == 0) wait_policy_.note_backlog();
    if (++served % kCommandsPerLook != 0) continue;
    if (sequencer.holds_launches())
      sequencer.flush_launches_older_than(worker_.time.now() - kLongestHold);
    if (served % kCommandsPerPoll == 0 || sequencer.urgency() >= Urgency::kSoon) sequencer.poll();
  }
}

void Session::idle(StreamSequencer& sequencer) {
  const auto ready = [&] {
    return !ring_.empty() || control_writer_->woken() || state_ != State::kOpen;
  };
  bool unsurveyed = true;
  for (Clock::time_point start = worker_.time.now(); !ready();) {
    const bool moved = sequencer.poll();
    const Clock::time_point now = worker_.time.now();
    if (moved) start = now;
    unsurveyed = unsurveyed || sequencer.running();
    sequencer.flush_launches_older_than(now - kLongestHold);
    if (now - surveyed_ >= kSurveyInterval) {
      surveyed_ = now;
      sequencer.survey();
      worker_.driver.flush_output();
      unsurveyed = sequencer.running();
      wait_policy_.count_cores();
    }
    const Clock::duration longest = sequencer.holds_launches() ? kLongestHold / 2
                                    : unsurveyed               ? kSurveyInterval
                                                               : ipc::kForever;
    client_.work.set_report_delay(wait_policy_.shortest_nap());
    wait_policy_.wait(ready, now - start, sequencer.urgency(), longest);
  }
}

void Session::wind_down(Dispatcher& dispatcher, StreamSequencer& sequencer, FailureRef failure) {
  wait_policy_.set_busy(false);
  client_.activity.note_call(false);
  dispatcher.depart();
  // Nobody could see the results of a dead client's unissued work, so it is dropped.
  if (!failure && !client_.has_shared && control_writer_->control().closed == 0)
    failure = std::make_shared<const Failure>(Code::kPeerFailed, client_.name(), " has ended");
  const Clock::time_point start = worker_.time.now();
  std::weak_ptr<const void> unfinished;
  for (bool abandoned = false;;) {
    try {
      if (!abandoned) {
        const Lease all_work = std::make_shared<int>();
        unfinished = all_work;
        sequencer.abandon(failure);
        sequencer.retire(all_work);
        abandoned = true;
      }
      if (control_writer_->take_wake()) sequencer.resume();
      sequencer.flush_launches_older_than();
      sequencer.poll();
      sequencer.survey();
      client_.activity.kernels_before_progress = sequencer.kernels_before_progress();
      if (unfinished.expired()) return;
      // Behind throttled work, a dead rank may yet arrive.
      const Clock::time_point now = worker_.time.now();
      if (sequencer.throttled()) worker_.orphan_last_throttled = now;
      if (now >= worker_.orphan_last_throttled.load() + CollectiveService::kDeadRankGrace)
        dispatcher.fail_operations_of_dead_ranks();
    } catch (...) {
      failure = note_failure();
      abandoned = false;
    }
    control_writer_->control().broker_bell.sleep_unless(
        [&] { return abandoned && control_writer_->woken(); },
        WaitPolicy::nap_after(worker_.time.now() - start,
                              std::max(sequencer.urgency(), Urgency::kSometime)));
  }
}

}  // namespace ctxbroker::broker
