#include "broker/streams/issued_stream.hpp"

namespace ctxbroker::broker {

void IssuedStream::close() {
  checkpoint();
  stream_.reset();
  followed_.reset();
}

DriverStream& IssuedStream::stream() {
  if (!stream_) stream_ = factory_(priority_);
  unmarked_ = true;
  if (followed_) {
    stream_->wait(*followed_);
    followed_.reset();
  }
  return *stream_;
}

DriverEventRef IssuedStream::checkpoint(bool timing) {
  if (unmarked_ || timing) {
    checkpoints_.push_back({issued_, stream().record(timing)});
    unmarked_ = false;
  }
  if (checkpoints_.empty()) {
    completed_ = issued_;
    return nullptr;
  }
  checkpoints_.back().position = issued_;
  return checkpoints_.back().event;
}

void IssuedStream::follow(DriverEventRef event) {
  checkpoints_.push_back({issued_, event});
  followed_ = std::move(event);
  unmarked_ = false;
}

void IssuedStream::hold(Lease lease) {
  if (!checkpoint()) return;
  checkpoints_.back().leases.push_back(std::move(lease));
  ++leases_;
}

void IssuedStream::poll() {
  if (checkpoints_.empty() || !checkpoints_.front().event->finished()) return;
  std::size_t finished = 1;
  if (checkpoints_.size() > 1 && checkpoints_.back().event->finished()) {
    finished = checkpoints_.size();
  }
  while (finished + 1 < checkpoints_.size() && checkpoints_[finished].event->finished()) ++finished;
  complete(finished);
}

void IssuedStream::poll_exactly() {
  if (unmarked_ && stream_->idle()) {
    complete(checkpoints_.size());
    unmarked_ = false;
  }
  if (!unmarked_) checkpoint();
  poll();
}

void IssuedStream::complete(std::size_t checkpoints) {
  for (; checkpoints > 0; --checkpoints) {
    completed_ = checkpoints_.front().position;
    leases_ -= checkpoints_.front().leases.size();
    checkpoints_.pop_front();
  }
}

}  // namespace ctxbroker::broker
