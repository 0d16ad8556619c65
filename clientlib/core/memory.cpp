#include "clientlib/core/memory.hpp"

namespace ctxbroker::core {

ipc::AddressReservation agree_on_addresses(std::uint64_t size,
                                           const std::function<void(Address)>& offer,
                                           std::uint64_t alignment) {
  for (int attempt = 0; attempt < 64; ++attempt) {
    auto reservation = ipc::AddressReservation::anywhere(size, alignment);
    try {
      offer(reservation.address());
      return reservation;
    } catch (const Failure& failure) {
      if (failure.code() != Code::kAddressTaken) throw;
    }
  }
  throw Failure(Code::kOutOfMemory, "the broker has no ", size >> 20, " MiB of addresses left");
}

ipc::Placement DeviceMemory::allocate(std::uint64_t size, bool exportable) {
  ipc::Placement placement{};
  with_room(size, [&] {
    placement = place([&] { return channel_.call(ipc::Allocate{size, exportable ? 1U : 0U}); });
  });
  return placement;
}

void DeviceMemory::with_room(std::uint64_t size, const std::function<void()>& take) {
  try {
    return take();
  } catch (const Failure& failure) {
    if (failure.code() != Code::kOutOfMemory) throw;
    const ipc::MemoryQuery::Reply memory = channel_.call(ipc::MemoryQuery{});
    if (size > memory.free + (memory.retiring != 0 ? memory.session : 0)) throw;
    if (memory.retiring != 0) channel_.quietly([&] { progress_.wait_for_all(); });
  }
  take();
}

ipc::Placement DeviceMemory::place(const std::function<ipc::Placement()>& call) {
  ipc::Placement placement = call();
  for (; placement.range_needed != 0; placement = call()) add_range(placement.range_needed);
  if (placement.address != 0) {
    const std::lock_guard lock(mutex_);
    ++regions_.try_emplace(placement.address, Region{placement.size, 0}).first->second.opens;
  }
  return placement;
}

void DeviceMemory::add_range(std::uint64_t needed) {
  std::unique_lock lock(mutex_);
  const std::uint64_t size =
      std::max(ipc::round_up(needed, ipc::kRangeStep),
               std::uint64_t{1} << std::min<std::size_t>(30 + 2 * ranges_.size(), 36));
  lock.unlock();
  ipc::AddressReservation range = agree_on_addresses(
      size,
      [&](Address address) {
        channel_.call(ipc::RangeAdd{address, size});
      },
      ipc::kRangeStep);
  lock.lock();
  ranges_.push_back(std::move(range));
}

void DeviceMemory::free(Address address) {
  forget(address);  // First: the broker may give the address to another thread at once.
  channel_.post(ipc::Free{address});
}

void DeviceMemory::forget(Address address) {
  const std::lock_guard lock(mutex_);
  if (--regions_.at(address).opens == 0) regions_.erase(address);
}

bool DeviceMemory::contains(Address address, std::uint64_t size) {
  channel_.check();
  const auto covered = [&] {
    const std::lock_guard lock(mutex_);
    return ipc::covers(regions_, address, size);
  };
  return covered() || (on_unknown_address(address) && covered());
}

ipc::Placement DeviceMemory::find(Address address) {
  const std::lock_guard lock(mutex_);
  const auto found = ipc::find_range(regions_, address);
  return found == regions_.end() ? ipc::Placement{}
                                 : ipc::Placement{found->first, found->second.size};
}

bool DeviceMemory::is_reserved(Address address) {
  channel_.check();
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(ranges_, [&](const ipc::AddressReservation& range) {
    return address - range.address() < range.size();
  });
}

}  // namespace ctxbroker::core
