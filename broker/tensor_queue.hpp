#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>

#include "broker/mailbox.hpp"
#include "broker/mark.hpp"
#include "broker/memory/block.hpp"

namespace ctxbroker::broker {

/// Blocks on their way between sessions. Thread-safe, and never waits: a caller that finds it full
/// or empty gets an announcement when that may have changed.
class TensorQueue {
 public:
  struct Entry {
    BlockRef block;  ///< Null for a tensor with no elements.
    MarkRef ready;
    ipc::Label label;
  };

  explicit TensorQueue(std::size_t capacity) : capacity_(capacity) {}

  [[nodiscard]] bool push(Entry entry, const std::shared_ptr<Mailbox>& caller);

  /// Shows the oldest entry, if any, to `take`, and removes it if that returns true.
  void pop(const std::function<bool(const Entry&)>& take, const std::shared_ptr<Mailbox>& caller);

 private:
  void add_waiter(const std::shared_ptr<Mailbox>& caller);
  void announce();

  std::mutex mutex_;
  std::size_t capacity_;
  std::deque<Entry> entries_;
  std::set<std::weak_ptr<Mailbox>, std::owner_less<>> waiters_;
};

}  // namespace ctxbroker::broker
