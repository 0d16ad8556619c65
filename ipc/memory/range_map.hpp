#pragma once

#include <cstdint>
#include <map>

namespace ctxbroker::ipc {

/// Ranges that do not overlap, by their first address. A Range has a `size`.
template <class Range>
using RangeMap = std::map<std::uint64_t, Range>;

/// The range that holds `address`, or end().
template <class Map>
[[nodiscard]] auto find_range(Map& ranges, std::uint64_t address) {
  auto found = ranges.upper_bound(address);
  if (found == ranges.begin()) return ranges.end();
  --found;
  return address - found->first < found->second.size ? found : ranges.end();
}

/// Whether ranges hold all `size` bytes at `address`, with no gap between them.
template <class Range>
[[nodiscard]] bool covers(const RangeMap<Range>& ranges, std::uint64_t address,
                          std::uint64_t size) {
  for (auto range = find_range(ranges, address); range != ranges.end(); ++range) {
    if (range->first > address) break;
    const std::uint64_t left = range->first + range->second.size - address;
    if (size <= left) return true;
    address += left;
    size -= left;
  }
  return size == 0;
}

/// Whether a range holds any of the `size` bytes at `address`.
template <class Range>
[[nodiscard]] bool overlaps(const RangeMap<Range>& ranges, std::uint64_t address,
                            std::uint64_t size) {
  const auto next = ranges.lower_bound(address);
  return find_range(ranges, address) != ranges.end() ||
         (next != ranges.end() && next->first - address < size);
}

}  // namespace ctxbroker::ipc
