#include "clientlib/core/event.hpp"

namespace ctxbroker::core {

Point Event::point() const {
  const Channel::Lock lock = session_->channel.lock();
  return point_;
}

void Event::share(const ipc::Token& token) {
  session_->channel.call(ipc::EventShare{id_, token});
  shared_ = true;
}

void Event::record(Stream& stream) {
  stream.session().check_owns(*session_, "the event");
  stream.make_room();
  {
    const Channel::Lock lock = session_->channel.lock();
    point_ = stream.push(lock, ipc::EventRecord{.event = id_, .timing = timing_ ? 1U : 0U});
  }
  // Or another process's wait could overtake the record.
  if (shared_) session_->channel.call(ipc::Flush{});
}

void Event::make_stream_wait(Stream& stream) const {
  stream.session().check_owns(*session_, "the event");
  stream.make_room();
  {
    const Channel::Lock lock = session_->channel.lock();
    if (!shared_ && (point_.slot == stream.end().slot || session_->progress.known_reached(point_)))
      return;
    stream.push(lock, ipc::EventWait{.event = id_});
  }
  // Or another process's next record could overtake the wait.
  if (shared_) session_->channel.call(ipc::Flush{});
}

bool Event::done() const {
  return shared_ ? session_->channel.call(ipc::EventPoll{id_}) != 0
                 : session_->progress.reached(point());
}

void Event::synchronize() const {
  if (shared_) {
    waiter()();
  } else {
    session_->progress.wait(point());
  }
}

std::function<void()> Event::waiter() const {
  Point awaited = point();
  if (shared_) {
    if (done()) return [] {};
    Stream follower(session_, 0, this);
    make_stream_wait(follower);
    awaited = follower.end();
  }
  return [session = session_, awaited] { session->progress.wait(awaited); };
}

void Event::check_timed(const Event& start) const {
  session_->check_owns(*start.session_, "the other event");
  if (!timing_ || !start.timing_) {
    throw Failure(Code::kInvalidHandle, "both events must be made with timing");
  }
  if (point().position == 0 || start.point().position == 0) {
    throw Failure(Code::kInvalidHandle, "both events must have been recorded");
  }
}

float Event::milliseconds_since(const Event& start) const {
  return session_->channel.call(ipc::EventElapsed{start.id_, id_});
}

}  // namespace ctxbroker::core
