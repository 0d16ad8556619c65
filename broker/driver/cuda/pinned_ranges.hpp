#pragma once

#include <shared_mutex>

#include "broker/driver/split_work.hpp"
#include "ipc/memory/range_map.hpp"

namespace ctxbroker::broker::cuda {

/// Pins host memory, and knows where one pinned range ends and the next begins. Thread-safe.
class PinnedRanges {
 public:
  /// As Driver::pin().
  [[nodiscard]] Lease pin(Address address, std::uint64_t size);

  /// As a BytesBeforeEdge.
  [[nodiscard]] std::uint64_t before_edge(Address address, std::uint64_t size) const;
  /// Whether the byte at `address` is pinned.
  [[nodiscard]] bool contains(Address address) const;

  template <class Work>
  [[nodiscard]] std::vector<Work> split(const Work& work) const {
    return split_at_edges(
        work, [this](Address address, std::uint64_t size) { return before_edge(address, size); });
  }

 private:
  struct Range {
    std::uint64_t size;
  };

  mutable std::shared_mutex mutex_;
  ipc::RangeMap<Range> ranges_;
};

}  // namespace ctxbroker::broker::cuda
