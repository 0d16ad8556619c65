#pragma once

#include <map>
#include <memory>
#include <mutex>

namespace ctxbroker::broker {

/// Finds the objects that sessions share, without keeping them alive. Thread-safe.
template <class Key, class T>
class WeakRegistry {
 public:
  [[nodiscard]] std::shared_ptr<T> find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(key);
    return found == entries_.end() ? nullptr : found->second.lock();
  }

  /// Adds what `make()` returns if nothing alive has this key.
  template <class Make>
  std::shared_ptr<T> find_or_add(const Key& key, const Make& make) {
    const std::lock_guard lock(mutex_);
    if (entries_.size() >= sweep_at_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.expired(); });
      sweep_at_ = 2 * entries_.size() + 64;
    }
    std::weak_ptr<T>& entry = entries_[key];
    std::shared_ptr<T> object = entry.lock();
    if (!object) entry = object = make();
    return object;
  }

 private:
  std::mutex mutex_;
  std::map<Key, std::weak_ptr<T>> entries_;
  std::size_t sweep_at_ = 0;
};

}  // namespace ctxbroker::broker
