#include "broker/collectives/remote/remote_executor.hpp"

#include <sys/prctl.h>

namespace ctxbroker::broker::remote {

RemoteExecutor::~RemoteExecutor() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void RemoteExecutor::push(Job job) {
  if (!thread_.joinable()) thread_ = std::thread([this] { run(); });
  const std::lock_guard lock(mutex_);
  jobs_.push_back(std::move(job));
  changed_.notify_one();
}

Scratch& RemoteExecutor::scratch() {
  if (!scratch_) scratch_ = std::make_unique<Scratch>(driver_);
  return *scratch_;
}

void RemoteExecutor::run() {
  prctl(PR_SET_TIMERSLACK, 1000);  // The default would add 50 µs to each nap.
  driver_.bind_thread();
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
    if (jobs_.empty()) break;
    const Job job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
  }
  scratch_.reset();
}

}  // namespace ctxbroker::broker::remote
