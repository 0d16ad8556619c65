#include "ipc/memory/free_list.hpp"

#include <iterator>

namespace ctxbroker::ipc {

void FreeList::insert(std::uint64_t address, std::uint64_t size) {
  by_address_.emplace(address, size);
  by_size_.emplace(size, address);
}

std::uint64_t FreeList::erase(std::uint64_t address) {
  const std::uint64_t size = by_address_.extract(address).mapped();
  by_size_.erase({size, address});
  return size;
}

void FreeList::add_arena(std::uint64_t address, std::uint64_t size) {
  arenas_.emplace(address, size);
  insert(address, size);
}

void FreeList::remove_arena(std::uint64_t address) {
  arenas_.erase(address);
  erase(address);
}

std::optional<std::uint64_t> FreeList::take(std::uint64_t size) {
  const auto best = by_size_.lower_bound({size, 0});
  if (best == by_size_.end()) return std::nullopt;
  const std::uint64_t address = best->second;
  if (const std::uint64_t left = erase(address) - size; left > 0) insert(address + size, left);
  return address;
}

bool FreeList::take_at(std::uint64_t address, std::uint64_t size) {
  const auto after = by_address_.upper_bound(address);
  if (after == by_address_.begin()) return false;
  const auto [start, length] = *std::prev(after);
  if (address + size > start + length) return false;
  erase(start);
  if (address > start) insert(start, address - start);
  if (const std::uint64_t left = start + length - (address + size); left > 0)
    insert(address + size, left);
  return true;
}

std::optional<std::uint64_t> FreeList::give(std::uint64_t address, std::uint64_t size) {
  const auto [arena, arena_size] = *std::prev(arenas_.upper_bound(address));
  if (address + size < arena + arena_size && by_address_.contains(address + size)) {
    size += erase(address + size);
  }
  if (const auto after = by_address_.lower_bound(address);
      address > arena && after != by_address_.begin()) {
    if (const auto [before, before_size] = *std::prev(after); before + before_size == address) {
      size += erase(before);
      address = before;
    }
  }
  insert(address, size);
  return size == arena_size ? std::optional(arena) : std::nullopt;
}

}  // namespace ctxbroker::ipc
