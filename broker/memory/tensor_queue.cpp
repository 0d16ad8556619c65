#include "broker/memory/tensor_queue.hpp"

namespace ctxbroker::broker {

bool TensorQueue::push(Entry entry, const std::shared_ptr<ClientNotifier>& caller) {
  const std::lock_guard lock(mutex_);
  if (entries_.size() >= capacity_) {
    add_waiter(caller);
    return false;
  }
  entries_.push_back(std::move(entry));
  notify_waiters();
  return true;
}

void TensorQueue::pop(const std::function<bool(const Entry&)>& take,
                      const std::shared_ptr<ClientNotifier>& caller) {
  const std::lock_guard lock(mutex_);
  if (entries_.empty()) {
    add_waiter(caller);
  } else if (take(entries_.front())) {
    entries_.pop_front();
    notify_waiters();
  }
}

void TensorQueue::add_waiter(const std::shared_ptr<ClientNotifier>& caller) {
  std::erase_if(waiters_, [](const auto& waiter) { return waiter.expired(); });
  waiters_.insert(caller);
}

void TensorQueue::notify_waiters() {
  for (const auto& waiter : waiters_) {
    if (const auto notifier = waiter.lock()) notifier->notify_client();
  }
  waiters_.clear();
}

}  // namespace ctxbroker::broker
