#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <set>

#include "broker/context/deferred_release.hpp"

namespace ctxbroker::broker {

/// The device memory that a CUlimit takes for each 1 of its value.
[[nodiscard]] std::uint64_t bytes_per_unit(std::uint32_t limit, const ipc::Device& device);

/// Knows which sessions need the context's stack and heap, and gives back what none does. A heap
/// that a kernel has used cannot change, so only a new worker gives that back. Thread-safe.
class ContextLimits {
 public:
  /// `deferred_release` is not used before the first need().
  ContextLimits(Driver& driver, DeferredRelease& deferred_release);

  /// Whether need() applies to this CUlimit. The others only ever rise.
  [[nodiscard]] static bool follows_need(std::uint32_t limit) {
    return limit == kStackLimit || limit == kHeapLimit;
  }
  [[nodiscard]] std::uint64_t initial(std::uint32_t limit) const {
    return limits_.at(limit).initial;
  }

  /// Keeps the limit from falling below `value` until the lease ends. It does not raise it.
  [[nodiscard]] Lease need(std::uint32_t limit, std::uint64_t value);
  /// For a session whose kernels call `malloc`.
  [[nodiscard]] Lease use_heap();
  /// Call after a limit may have risen.
  void read_limits();

  // These make no call to the driver.

  /// Whether the heap has been used, and only by sessions that have ended.
  [[nodiscard]] bool heap_is_abandoned() const;
  /// What the context holds for stacks beyond its initial size, and for the heap.
  [[nodiscard]] std::uint64_t stack_bytes() const;
  [[nodiscard]] std::uint64_t heap_bytes() const;

 private:
  struct Limit {
    std::uint64_t initial = 0;
    std::atomic<std::uint64_t> value = 0;
    std::multiset<std::uint64_t> needs;
  };

  /// Stalls.
  void lower(std::uint32_t limit) noexcept;

  Driver& driver_;
  DeferredRelease& deferred_release_;
  std::mutex mutex_;  // Guards the needs, and keeps a new one from coming while a limit falls.
  std::array<Limit, kHeapLimit + 1> limits_;
  std::atomic<bool> heap_used_ = false;
  std::atomic<int> heap_users_ = 0;
};

}  // namespace ctxbroker::broker
