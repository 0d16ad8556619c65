#include "broker/memory/heap.hpp"

#include <utility>

#include "ipc/memory/address_space.hpp"

namespace ctxbroker::broker {
namespace {

constexpr std::uint64_t kAlignment = 512;  // As cuMemAlloc's.
constexpr std::uint64_t kMaxInSlab = ipc::kPageBytes / 2;
constexpr std::size_t kMaxRanges = 4096;

}  // namespace

void Heap::add_range(Address address, std::uint64_t size) {
  if (!ipc::is_page_range(address, size)) throw Failure(Code::kProtocol, "a bad address range");
  if (ranges_.size() >= kMaxRanges) {
    throw Failure(Code::kLimit, "a session may have ", kMaxRanges, " address ranges");
  }
  ranges_.push_back(driver_.reserve(address, size));
  const std::lock_guard lock(mutex_);
  free_addresses_.add_arena(address, size);
}

std::optional<Heap::Mapping> Heap::map(std::shared_ptr<const Pages> pages) {
  std::unique_lock lock(mutex_);
  const std::optional<Address> address = free_addresses_.take(pages->size);
  lock.unlock();
  if (!address) return std::nullopt;

  struct Parts {  // They end in the reverse order.
    std::shared_ptr<const Pages> pages;
    Lease addresses;
    Lease mapped;
  };
  auto parts = std::make_shared<Parts>();
  parts->pages = pages;
  parts->addresses = make_lease([self = shared_from_this(), at = *address, size = pages->size] {
    const std::lock_guard giving(self->mutex_);
    self->free_addresses_.give(at, size);
  });
  parts->mapped = pages->memory->map(*address);
  return Mapping{*address, std::move(pages), std::move(parts)};
}

std::optional<Heap::Mapping> Heap::map_new(std::uint64_t size) {
  return map(Pages::create(driver_, *account_, size));
}

BlockRef Heap::allocate(std::uint64_t size) {
  if (size > kMaxInSlab) {
    std::optional<Mapping> mapping = map_new(ipc::round_up(size, ipc::kPageBytes));
    if (!mapping) return nullptr;
    return std::make_shared<Block>(Block{.address = mapping->address,
                                         .size = size,
                                         .pages = std::move(mapping->pages),
                                         .lease = std::move(mapping->lease)});
  }
  if (BlockRef block = take_from_slab(size)) return block;
  std::optional<Mapping> slab = map_new(ipc::kPageBytes);
  if (!slab) return nullptr;
  {
    const std::lock_guard lock(mutex_);
    free_in_slabs_.add_arena(slab->address, ipc::kPageBytes);
    if (!empty_slab_) empty_slab_ = slab->address;
    slabs_.emplace(slab->address, *slab);
  }
  return take_from_slab(size);
}

std::shared_ptr<Block> Heap::take_from_slab(std::uint64_t size) {
  auto block = std::make_shared<Block>();
  const std::uint64_t taken = ipc::round_up(size, kAlignment);
  const std::lock_guard lock(mutex_);
  const std::optional<Address> address = free_in_slabs_.take(taken);
  if (!address) return nullptr;
  block->address = *address;
  block->size = size;
  block->offset = *address % ipc::kPageBytes;
  const Address slab = *address - block->offset;
  if (empty_slab_ == slab) empty_slab_.reset();
  block->pages = slabs_.at(slab).pages;
  block->lease = make_lease(
      [self = shared_from_this(), at = *address, taken] { self->give_to_slab(at, taken); });
  return block;
}

void Heap::give_to_slab(Address address, std::uint64_t size) {
  Lease removed;
  const std::lock_guard lock(mutex_);
  const std::optional<Address> emptied = free_in_slabs_.give(address, size);
  if (!emptied) return;
  if (closed_ || empty_slab_) {
    removed = remove_slab(*emptied);
  } else {
    empty_slab_ = emptied;
  }
}

Lease Heap::remove_slab(Address slab) {
  free_in_slabs_.remove_arena(slab);
  return std::move(slabs_.extract(slab).mapped().lease);
}

void Heap::close() {
  Lease removed;
  const std::lock_guard lock(mutex_);
  closed_ = true;
  if (empty_slab_) removed = remove_slab(*std::exchange(empty_slab_, std::nullopt));
}

}  // namespace ctxbroker::broker
