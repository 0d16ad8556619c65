#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <optional>

#include "clientlib/core/session/device_memory.hpp"

namespace ctxbroker::core {

/// Blocks of device memory that have addresses at once, and memory only when a command first names
/// them. That is sound only for a block whose address reaches the GPU by no other way than a
/// command's own fields, a kernel's parameters, a tensor map or a small upload. Thread-safe.
class DeferredMemory {
 public:
  DeferredMemory(Channel& channel, DeviceMemory& memory, std::function<ipc::Id()> new_id);

  /// Returns nothing if the block is too large, or if there have been too many.
  [[nodiscard]] std::optional<Address> reserve(std::uint64_t size);
  void free(Address address);

  // These throw kOutOfMemory, and then leave the block as it was.

  /// Gives the block at or just before `address` its memory. Returns whether there is such a block.
  bool touch(Address address);
  /// Touches whatever looks like an address in `bytes`.
  void touch_all_in(Bytes bytes) {
    if (unbacked_.load(std::memory_order_acquire) != 0) scan(bytes);
  }

 private:
  /// All the blocks' addresses have the same upper half, so a search for that finds them.
  static constexpr std::uint64_t kArenaBytes = 1ULL << 32;
  static constexpr std::uint64_t kSlotBytes = 128 << 20;

  struct Slot {
    std::uint64_t size = 0;  // 0 while it is free.
    bool backed = false;
  };

  void scan(Bytes bytes);

  Channel& channel_;
  DeviceMemory& memory_;
  std::function<ipc::Id()> new_id_;
  std::mutex mutex_;
  std::optional<ipc::AddressReservation> arena_;
  std::atomic<Address> start_ = 0;
  std::atomic<int> unbacked_ = 0;
  std::array<Slot, kArenaBytes / kSlotBytes> slots_;
};

}  // namespace ctxbroker::core
