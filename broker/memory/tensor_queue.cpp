#include "broker/memory/tensor_queue.hpp"

namespace ctxbroker::broker {

bool TensorQueue::push(Item item, const std::shared_ptr<ClientNotifier>& caller) {
  const std::lock_guard lock(mutex_);
  if (items_.size() >= capacity_) {
    add_waiter(caller);
    return false;
  }
  items_.push_back(std::move(item));
  notify_waiters();
  return true;
}

void TensorQueue::pop(const std::function<bool(const Item&)>& take,
                      const std::shared_ptr<ClientNotifier>& caller) {
  const std::lock_guard lock(mutex_);
  if (items_.empty()) {
    add_waiter(caller);
  } else if (take(items_.front())) {
    items_.pop_front();
    notify_waiters();
  }
}

void TensorQueue::restore(Item item) {
  const std::lock_guard lock(mutex_);
  items_.push_back(std::move(item));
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
