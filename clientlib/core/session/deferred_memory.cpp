#include "clientlib/core/session/deferred_memory.hpp"

#include <bit>

namespace ctxbroker::core {

DeferredMemory::DeferredMemory(Channel& channel, DeviceMemory& memory,
                               std::function<ipc::Id()> new_id)
    : channel_(channel), memory_(memory), new_id_(std::move(new_id)) {
  memory_.on_unknown_address = [this](Address address) { return touch(address); };
}

std::optional<Address> DeferredMemory::reserve(std::uint64_t size) {
  channel_.check();
  const std::lock_guard lock(mutex_);
  auto* const slot = std::ranges::find(slots_, 0, &Slot::size);
  // Less than a slot, so that an address just past a block's end still names that block.
  if (size == 0 || size >= kSlotBytes || slot == slots_.end()) return std::nullopt;
  if (!arena_) {
    const auto reserve_in_broker = [&](Address address) {
      channel_.call(ipc::RangeReserve{address, kArenaBytes});
    };
    start_ =
        arena_.emplace(agree_on_addresses(channel_, kArenaBytes, reserve_in_broker, kArenaBytes))
            .address();
  }
  *slot = {size};
  ++unbacked_;
  return start_ + static_cast<std::uint64_t>(slot - slots_.begin()) * kSlotBytes;
}

void DeferredMemory::free(Address address) {
  const std::lock_guard lock(mutex_);
  Slot& slot = slots_.at((address - start_) / kSlotBytes);
  if (slot.backed) {
    memory_.free(address);  // The broker unmaps it later, so the slot is never used again.
  } else {
    slot = {};
    --unbacked_;
  }
}

bool DeferredMemory::touch(Address address) {
  const Address start = start_.load();
  if (start == 0 || address - start >= kArenaBytes) return false;
  const std::lock_guard lock(mutex_);
  Slot& slot = slots_[(address - start) / kSlotBytes];
  if (slot.size == 0 || slot.backed) return slot.backed;

  const ipc::Placement block{address - address % kSlotBytes, slot.size};
  const ipc::Id pages = new_id_();
  const std::uint64_t size = ipc::round_up(slot.size, ipc::kPageBytes);
  // It does not wait for freed memory: the caller may be the one that a parked stream waits for.
  channel_.call(ipc::PagesCreate{pages, size});
  try {
    channel_.call(ipc::PagesMap{pages, block.address});
  } catch (const Failure&) {
    channel_.post(ipc::PagesRelease{pages});
    throw;
  }
  channel_.post(ipc::PagesRelease{pages});
  memory_.place([&] { return block; });
  slot.backed = true;
  --unbacked_;
  return true;
}

void DeferredMemory::scan(Bytes bytes) {
  static_assert(std::endian::native == std::endian::little);
  constexpr std::size_t kHalf = sizeof(Address) / 2;
  const Address start = start_.load();
  // memchr is fast, and the arena's fifth byte is random.
  const auto marker = static_cast<unsigned char>(start >> 32);
  while (bytes.size() >= sizeof(Address)) {
    const void* const found =
        std::memchr(&bytes[kHalf], marker, bytes.size() - sizeof(Address) + 1);
    if (found == nullptr) return;
    bytes = {static_cast<const std::byte*>(found) - kHalf, bytes.data() + bytes.size()};
    Address word = 0;
    std::memcpy(&word, bytes.data(), sizeof word);
    if (word - start < kArenaBytes) touch(word);
    bytes = bytes.subspan(1);
  }
}

}  // namespace ctxbroker::core
