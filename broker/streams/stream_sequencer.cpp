#include "broker/streams/stream_sequencer.hpp"

#include <algorithm>
#include <utility>

#include "ipc/control.hpp"

namespace ctxbroker::broker {
namespace {

/// A busy stream publishes its progress this often, so that its client rarely has to ask.
constexpr std::uint64_t kProgressInterval = ipc::kStreamWindow / 8;
constexpr std::size_t kMaxQueuedBytes = std::size_t{1} << 30;

void set_member(std::set<ipc::Slot>& set, ipc::Slot slot, bool member) {
  if (member) {
    set.insert(slot);
  } else {
    set.erase(slot);
  }
}

/// A copy, for a loop that changes the set.
std::vector<ipc::Slot> snapshot(const std::set<ipc::Slot>& set) { return {set.begin(), set.end()}; }

}  // namespace

StreamSequencer::Stream& StreamSequencer::find(ipc::Slot slot) {
  if (slot >= streams_.size()) throw Failure(Code::kProtocol, "there is no stream ", slot);
  return *streams_[slot];
}

StreamSequencer::Stream& StreamSequencer::use(ipc::Slot slot) {
  Stream& stream = find(slot);
  if (!stream.open) throw Failure(Code::kProtocol, "stream ", slot, " is closed");
  if (stream.unfinished) return stream;
  unfinished_.insert(slot);
  stream.unfinished = true;
  set_running(stream, true);
  return stream;
}

void StreamSequencer::open(ipc::Slot slot, int priority) {
  if (slot == streams_.size() && slot < ipc::kMaxStreams) {
    streams_.emplace_back(new Stream{slot, IssuedStream(factory_)});
  }
  Stream& stream = find(slot);
  if (stream.open || stream.unfinished)
    throw Failure(Code::kProtocol, "stream ", slot, " is in use");
  stream.open = true;
  stream.issued_stream.set_priority(priority);
}

void StreamSequencer::close(ipc::Slot slot) {
  Stream& stream = use(slot);
  stream.open = false;
  // A lease has it polled to its end, after which the client may reuse the slot.
  enqueue(stream, {.kind = Step::Kind::kClose, .leases = {Lease()}});
}

MarkRef StreamSequencer::record(ipc::Slot slot, bool timing) {
  Stream& stream = use(slot);
  auto mark = std::make_shared<Mark>();
  mark->stall(stream.stall);
  enqueue(stream, {.kind = Step::Kind::kRecord, .mark = mark, .timing = timing});
  return mark;
}

void StreamSequencer::wait(ipc::Slot slot, MarkRef mark, bool follows) {
  enqueue(use(slot), {.kind = Step::Kind::kWait, .mark = std::move(mark), .follows = follows});
}

void StreamSequencer::arrive(ipc::Slot slot, Action action) {
  enqueue(use(slot), {.kind = Step::Kind::kAction, .action = std::move(action)}, false);
}

void StreamSequencer::enqueue(Stream& stream, Step step, bool counted) {
  if (step.kind != Step::Kind::kWait && queued_bytes_ > kMaxQueuedBytes) {
    throw Failure(Code::kLimit, "over 1 GiB of commands wait behind collectives");
  }
  step.position = counted ? ++stream.submitted : stream.submitted;
  queued_bytes_ += sizeof step + step.bytes;
  stream.queue.push_back(std::move(step));
  if (stream.queue.size() == 1) pump(stream);
}

void StreamSequencer::pump(Stream& stream) {
  set_running(stream, true);
  // A step stays queued until it is done, so that a failure cannot end its leases early.
  while (!stream.queue.empty() && execute(stream, stream.queue.front())) {
    Step& step = stream.queue.front();
    advance(stream, step.position);
    if (step.watched) stream.issued_stream.checkpoint();
    for (const Lease& lease : step.leases) stream.issued_stream.hold(lease);
    queued_bytes_ -= sizeof step + step.bytes;
    stream.queue.pop_front();
  }
  settle(stream);
}

bool StreamSequencer::execute(Stream& stream, Step& step) {
  IssuedStream& issued_stream = stream.issued_stream;
  switch (step.kind) {
    case Step::Kind::kAction:
      if (!stream.dropping) step.action(issued_stream);
      break;
    case Step::Kind::kRecord:
      if (stream.dropping) {
        step.mark->stall(stream.dropping);
      } else {
        issued_stream.advance(step.position);
        step.mark->issue(issued_stream.checkpoint(step.timing));
      }
      break;
    case Step::Kind::kWait: {
      // Even a dropping stream waits: a collective that it has reached may yet use its memory.
      Mark::State state = step.mark->read(waker_);
      if (abandoned_ && state.stall) {
        if (!stream.dropping) stream.dropping = state.stall;
        break;
      }
      if (!stream.dropping) set_stall(stream, state.stall);
      if (!state.issued) return false;
      if (state.event && step.follows) {
        issued_stream.advance(step.position);
        issued_stream.follow(std::move(state.event));
      } else if (state.event) {
        issued_stream.stream().wait(*state.event);
      }
      break;
    }
    case Step::Kind::kClose:
      issued_stream.close();
      break;
  }
  return true;
}

void StreamSequencer::advance(Stream& stream, std::uint64_t position) {
  stream.issued_stream.advance(position);
  if (stream.issued_stream.holds_launches()) {
    if (!std::exchange(stream.holding, true)) holding_launches_.push_back(&stream);
    return;  // A checkpoint would cut the run of launches short.
  }
  if (position - stream.reported < kProgressInterval) return;
  stream.reported = position;
  stream.issued_stream.poll();
  stream.issued_stream.checkpoint();
  settle(stream);
}

void StreamSequencer::set_stall(Stream& stream, const FailureRef& stall) {
  if (stream.stall == stall) return;
  stream.stall = stall;
  for (const Step& step : stream.queue) {
    if (step.kind == Step::Kind::kRecord) step.mark->stall(stall);
  }
}

bool StreamSequencer::settle(Stream& stream) {
  const IssuedStream& issued_stream = stream.issued_stream;
  const bool parked = !stream.queue.empty();
  if (!issued_stream.may_be_running()) stream.issued_stream.checkpoint();
  stream.unfinished = parked || issued_stream.may_be_running();
  set_member(unfinished_, stream.slot, stream.unfinished);
  set_member(parked_, stream.slot, parked);
  set_member(polled_, stream.slot,
             issued_stream.holds_leases() ||
                 (issued_stream.has_checkpoints() && issued_stream.completed() < stream.watched));
  set_running(stream, issued_stream.may_be_running());

  const std::pair<std::uint64_t, std::uint64_t> progress{
      issued_stream.completed(), parked && stream.stall ? stream.queue.front().position : 0};
  if (progress == stream.published) return false;
  stream.published = progress;
  observer_.publish(stream.slot, progress.first, progress.second);
  return true;
}

void StreamSequencer::set_running(Stream& stream, bool running) {
  if (stream.running != running) running_ = running ? running_ + 1 : running_ - 1;
  stream.running = running;
  const std::pair now(running_ > 0, !parked_.empty());
  if (now != std::exchange(noted_, now)) observer_.note_streams(now.first, now.second);
}

void StreamSequencer::retire(const Lease& lease) {
  for (const ipc::Slot slot : snapshot(unfinished_)) {
    Stream& stream = *streams_[slot];
    if (stream.queue.empty()) {
      stream.issued_stream.hold(lease);
      settle(stream);
    } else {
      stream.queue.back().leases.push_back(lease);
    }
  }
}

void StreamSequencer::watch(ipc::Slot slot, std::uint64_t position) {
  Stream& stream = find(slot);
  if (position > stream.submitted) {
    throw Failure(Code::kProtocol, "stream ", slot, " has no position ", position);
  }
  if (position <= stream.issued_stream.completed()) return;
  stream.watched = std::max(stream.watched, position);
  if (position <= stream.issued_stream.issued()) {
    stream.issued_stream.checkpoint();
  } else {
    std::ranges::lower_bound(stream.queue, position, {}, &Step::position)->watched = true;
  }
  settle(stream);
}

void StreamSequencer::poll_exactly(ipc::Slot slot, std::uint64_t position) {
  Stream& stream = find(slot);
  stream.issued_stream.poll_exactly();
  settle(stream);
  if (stream.stall && position > stream.issued_stream.issued()) throw Failure(*stream.stall);
}

bool StreamSequencer::poll() {
  bool moved = false;
  for (auto next = polled_.begin(); next != polled_.end();) {
    Stream& stream = *streams_[*next++];
    stream.issued_stream.poll();
    moved |= settle(stream);
  }
  return moved;
}

void StreamSequencer::flush_launches_older_than(ipc::Clock::time_point deadline) {
  for (Stream* const stream : holding_launches_)
    stream->issued_stream.flush_launches_older_than(deadline);
  std::erase_if(holding_launches_, [](Stream* stream) {
    stream->holding = stream->issued_stream.holds_launches();
    return !stream->holding;
  });
}

void StreamSequencer::survey() {
  for (const ipc::Slot slot : snapshot(unfinished_)) {
    streams_[slot]->issued_stream.poll_exactly();
    settle(*streams_[slot]);
  }
}

StreamSequencer::Urgency StreamSequencer::urgency() const {
  if (polled_.empty()) return Urgency::kNever;
  const bool watched = std::ranges::any_of(polled_, [&](ipc::Slot slot) {
    return streams_[slot]->issued_stream.completed() < streams_[slot]->watched;
  });
  return watched ? Urgency::kNow : Urgency::kSometime;
}

void StreamSequencer::resume() {
  for (const ipc::Slot slot : snapshot(parked_)) pump(*streams_[slot]);
}

void StreamSequencer::abandon(const FailureRef& failure) {
  abandoned_ = true;
  for (const auto& stream : streams_) {
    stream->watched = 0;
    if (failure) stream->dropping = failure;
    if (!stream->queue.empty()) parked_.insert(stream->slot);
  }
  resume();
}

}  // namespace ctxbroker::broker
