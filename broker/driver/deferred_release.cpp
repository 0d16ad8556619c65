#include "broker/driver/deferred_release.hpp"

#include <chrono>
#include <utility>

namespace ctxbroker::broker {

DeferredRelease::~DeferredRelease() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

Lease DeferredRelease::adopt(Lease lease) {
  return make_lease([this, lease = std::move(lease)]() mutable {
    const std::lock_guard lock(mutex_);
    ended_.push_back(std::move(lease));
    changed_.notify_one();
  });
}

void DeferredRelease::run() {
  using namespace std::chrono_literals;
  driver_.bind_thread();
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] { return stopping_ || !ended_.empty(); });
    if (ended_.empty()) return;
    for (int tries = 0; tries < 100 && !stopping_ && !driver_.idle(); ++tries) {
      changed_.wait_for(lock, 50ms, [&] { return stopping_; });
    }
    std::vector<Lease> batch = std::exchange(ended_, {});
    lock.unlock();
    batch.clear();
    lock.lock();
  }
}

}  // namespace ctxbroker::broker
