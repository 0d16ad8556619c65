#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>

#include "broker/base/client_notifier.hpp"
#include "broker/memory/block.hpp"
#include "broker/streams/mark.hpp"

namespace ctxbroker::broker {

/// A queue of memory blocks on their way from one session to another. Thread-safe, and never waits:
/// a caller that finds the queue full or empty is notified when that may have changed.
class TensorQueue {
 public:
  struct Item {
    BlockRef block;  ///< Null for a tensor with no elements.
    MarkRef ready;
    ipc::Label label;
    EntryRef entry;  ///< Of the push.
  };

  explicit TensorQueue(std::size_t capacity) : capacity_(capacity) {}

  [[nodiscard]] bool push(Item item, const std::shared_ptr<ClientNotifier>& caller);

  /// Passes the oldest item, if any, to `take`. Removes the item if `take` returns true.
  void pop(const std::function<bool(const Item&)>& take,
           const std::shared_ptr<ClientNotifier>& caller);

  /// For an item that the last worker had accepted.
  void restore(Item item);
  [[nodiscard]] std::size_t capacity() const { return capacity_; }

  ShareGroup users;

 private:
  void add_waiter(const std::shared_ptr<ClientNotifier>& caller);
  void notify_waiters();

  std::mutex mutex_;
  std::size_t capacity_;
  std::deque<Item> items_;
  std::set<std::weak_ptr<ClientNotifier>, std::owner_less<>> waiters_;
};

}  // namespace ctxbroker::broker
