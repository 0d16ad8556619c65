#include "clientlib/core/event.hpp"

namespace ctxbroker::core {

Point Event::point() const {
  const Channel::Lock lock = session_->channel.lock();
  return point_;
}

void Event::record(Stream& stream) {
  stream.session().check_owns(*session_, "the event");
  stream.make_room();
  const Channel::Lock lock = session_->channel.lock();
  point_ = stream.push(lock, ipc::EventRecord{.event = id_, .timing = timing_ ? 1U : 0U});
}

void Event::hold_back(Stream& stream) const {
  stream.session().check_owns(*session_, "the event");
  stream.make_room();
  const Channel::Lock lock = session_->channel.lock();
  if (point_.slot == stream.end().slot || session_->progress.known_reached(point_)) return;
  stream.push(lock, ipc::EventWait{.event = id_});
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
