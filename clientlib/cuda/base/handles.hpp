#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "clientlib/cuda/base/common.hpp"

namespace ctxbroker::cuda {

/// The objects of one kind that the program has handles for. A handle is the object's address, and
/// is checked before it is used. Thread-safe. No object is destroyed under the lock.
template <class T>
class Handles {
 public:
  template <class Handle>
  Handle add(std::shared_ptr<T> object) {
    T* const address = object.get();
    const std::lock_guard lock(mutex_);
    of_destroyed_contexts_.erase(address);
    objects_.emplace(address, std::move(object));
    return reinterpret_cast<Handle>(address);
  }

  [[nodiscard]] std::shared_ptr<T> find(const void* handle,
                                        CUresult unknown = CUDA_ERROR_INVALID_HANDLE) {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(handle);
    require(found != objects_.end() || !of_destroyed_contexts_.contains(handle),
            "a handle's context has been destroyed", CUDA_ERROR_CONTEXT_IS_DESTROYED);
    require(found != objects_.end(), "a handle is null, destroyed or of another kind", unknown);
    return found->second;
  }

  [[nodiscard]] bool contains(const void* handle) {
    const std::lock_guard lock(mutex_);
    return objects_.contains(handle);
  }

  /// Returns null for an unknown handle.
  std::shared_ptr<T> forget(const void* handle) {
    const std::lock_guard lock(mutex_);
    auto node = objects_.extract(handle);
    return node ? std::move(node.mapped()) : nullptr;
  }

  /// From now on, find() says that its context has been destroyed.
  void forget_with_context(const void* handle) {
    const std::shared_ptr<T> object = forget(handle);
    const std::lock_guard lock(mutex_);
    if (object) of_destroyed_contexts_.insert(handle);
  }

  std::shared_ptr<T> remove(const void* handle, CUresult unknown = CUDA_ERROR_INVALID_HANDLE) {
    std::shared_ptr<T> object = find(handle, unknown);
    forget(handle);
    return object;
  }

  [[nodiscard]] std::vector<std::shared_ptr<T>> all() {
    const std::lock_guard lock(mutex_);
    std::vector<std::shared_ptr<T>> objects;
    objects.reserve(objects_.size());
    for (const auto& [handle, object] : objects_) objects.push_back(object);
    return objects;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<const void*, std::shared_ptr<T>> objects_;
  std::unordered_set<const void*> of_destroyed_contexts_;
};

template <class T>
Handles<T>& handles() {
  return forever<Handles<T>>();
}

}  // namespace ctxbroker::cuda
