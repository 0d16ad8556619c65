#include "broker/links/courier.hpp"

#include <sys/prctl.h>

#include "ipc/address_space.hpp"

namespace ctxbroker::broker::links {

Workbench::Workbench(Driver& driver) {
  constexpr std::uint64_t kReserved = ipc::round_up(kScratchBytes, ipc::kRangeStep);
  for (int tries = 1; !range_; ++tries) {
    scratch_ = ipc::AddressReservation::anywhere(kReserved, ipc::kRangeStep).address();
    try {
      range_ = driver.reserve(scratch_, kReserved);
    } catch (const Failure& failure) {
      if (failure.code() != Code::kAddressTaken || tries == 16) throw;
    }
  }
  memory_ = driver.create_memory(kScratchBytes);
  mapping_ = memory_->map(scratch_);
  // Other GPUs spin while this one's share waits for its turn.
  stream_ = driver.create_stream(driver.device().greatest_priority);
}

Courier::~Courier() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Courier::push(Job job) {
  if (!thread_.joinable()) thread_ = std::thread([this] { run(); });
  const std::lock_guard lock(mutex_);
  jobs_.push_back(std::move(job));
  changed_.notify_one();
}

Workbench& Courier::workbench() {
  if (!workbench_) workbench_ = std::make_unique<Workbench>(driver_);
  return *workbench_;
}

void Courier::run() {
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
  workbench_.reset();
}

}  // namespace ctxbroker::broker::links
