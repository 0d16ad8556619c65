#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace ctxbroker::ipc {

/// The unused parts of some arenas of addresses. Best fit, in logarithmic time. Parts of different
/// arenas never merge, even where they touch. Not thread-safe.
class FreeList {
 public:
  void add_arena(std::uint64_t address, std::uint64_t size);
  /// The arena must be wholly free.
  void remove_arena(std::uint64_t address);

  /// Results are as aligned as the arenas and all sizes are.
  [[nodiscard]] std::optional<std::uint64_t> take(std::uint64_t size);

  /// Returns false unless all of it is free.
  [[nodiscard]] bool take_at(std::uint64_t address, std::uint64_t size);

  /// Returns what take() gave out. If that leaves its arena wholly free, returns the arena.
  std::optional<std::uint64_t> give(std::uint64_t address, std::uint64_t size);

 private:
  void insert(std::uint64_t address, std::uint64_t size);
  std::uint64_t erase(std::uint64_t address);

  std::map<std::uint64_t, std::uint64_t> arenas_;
  std::map<std::uint64_t, std::uint64_t> by_address_;
  std::set<std::pair<std::uint64_t, std::uint64_t>> by_size_;
};

}  // namespace ctxbroker::ipc
