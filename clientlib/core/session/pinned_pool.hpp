#pragma once

#include <mutex>

#include "clientlib/core/connection/channel.hpp"
#include "ipc/memory/free_list.hpp"
#include "ipc/memory/range_map.hpp"
#include "ipc/segment.hpp"

namespace ctxbroker::core {

/// Host memory that the broker has mapped at the same address, and pinned. Pinning is slow, so
/// blocks are carved from segments, and small segments are kept. Thread-safe.
class PinnedPool {
 public:
  explicit PinnedPool(Channel& channel) : channel_(channel) {}

  [[nodiscard]] Address allocate(std::uint64_t size);
  /// No queued work may still use the block.
  void free(Address address);

  [[nodiscard]] bool contains(Address address, std::uint64_t size);
  /// The block that holds `address`. The size is 0 if none does.
  [[nodiscard]] ipc::Placement find(Address address);

 private:
  struct Segment {
    std::uint64_t size;
    ipc::Segment mapping;
  };

  struct Block {
    std::uint64_t size;
  };

  [[nodiscard]] Segment create_segment(std::uint64_t size);

  Channel& channel_;
  std::mutex mutex_;
  ipc::RangeMap<Segment> segments_;
  ipc::RangeMap<Block> blocks_;
  ipc::FreeList free_;
};

}  // namespace ctxbroker::core
