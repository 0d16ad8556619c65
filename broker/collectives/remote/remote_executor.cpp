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

void RemoteExecutor::push(Task task) {
  if (!thread_.joinable()) thread_ = std::thread([this] { run(); });
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  changed_.notify_one();
}

Scratch& RemoteExecutor::scratch() {
  if (!scratch_) scratch_ = std::make_unique<Scratch>(driver_);
  return *scratch_;
}

void RemoteExecutor::await_admission(Duration cost) {
  for (const Candidate next{cost, {}, ipc::Clock::now()};;) {
    source_.set_running(true);
    if (source_.admits(next)) return source_.set_held(false);
    source_.set_running(false);
    source_.set_held(true);
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

void RemoteExecutor::run() {
  prctl(PR_SET_TIMERSLACK, 1000);  // The default would add 50 µs to each nap.
  driver_.bind_thread();
  for (Duration last_took{};;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) break;
    const Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    await_admission(last_took);
    const Time start = ipc::Clock::now();
    task();
    last_took = ipc::Clock::now() - start;
    source_.set_running(false);
  }
  scratch_.reset();
}

}  // namespace ctxbroker::broker::remote
