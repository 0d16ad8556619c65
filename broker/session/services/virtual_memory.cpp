#include "broker/session/services/virtual_memory.hpp"

#include "ipc/memory/address_space.hpp"

namespace ctxbroker::broker {

ipc::Done VirtualMemoryService::serve(const ipc::RangeReserve& command) {
  constexpr std::size_t kMaxRanges = 16384;
  if (!ipc::is_page_range(command.address, command.size))
    throw Failure(Code::kProtocol, "a bad address range");
  if (ranges_.size() >= kMaxRanges)
    throw Failure(Code::kLimit, "a session may reserve ", kMaxRanges, " ranges");
  context_.sequencer.poll();
  Lease lease = context_.worker.driver.reserve(command.address, command.size);
  Lease noted = context_.worker.reserved_ranges.note(command.address, command.size);
  ranges_[command.address] = {
      command.size, std::make_shared<Reservation>(Reservation{std::move(noted), std::move(lease)})};
  return {};
}

ipc::Done VirtualMemoryService::serve(const ipc::PagesCreate& command) {
  Driver& driver = context_.worker.driver;
  if (command.size == 0 || command.size % ipc::kPageBytes != 0) {
    throw Failure(Code::kInvalidValue, "physical memory comes in pages of 2 MiB");
  }
  if (command.size > driver.device().memory_bytes)
    throw Failure(Code::kOutOfMemory, "out of device memory");
  context_.sequencer.poll();
  pages_.add(command.pages, Pages::create(driver, memory_.account(), command.size));
  return {};
}

ipc::Done VirtualMemoryService::serve(const ipc::PagesMap& command) {
  const std::shared_ptr<const Pages>& pages = pages_.at(command.pages);
  const Address address = command.address;
  const auto range = ipc::find_range(ranges_, address);
  if (range == ranges_.end() || address % ipc::kPageBytes != 0 ||
      pages->size > range->first + range->second.size - address) {
    throw Failure(Code::kInvalidValue, "the pages do not fit in one reserved range");
  }
  context_.sequencer.poll();
  const std::shared_ptr<Reservation>& reservation = range->second.reservation;
  if (ipc::overlaps(reservation->mapped, address, pages->size)) {
    throw Failure(Code::kAddressTaken, "these addresses are still mapped");
  }
  Lease mapping = pages->memory->map(address);
  reservation->mapped.emplace(address, Mapped{pages->size});
  // No other session holds a mapping, so this runs on our thread.
  memory_.add_mapping(address, pages->size,
                      make_lease([=, mapping = std::move(mapping), keep = pages]() mutable {
                        mapping.reset();
                        reservation->mapped.erase(address);
                      }));
  return {};
}

ipc::Token VirtualMemoryService::serve(const ipc::PagesExport& command) {
  const std::shared_ptr<const Pages>& pages = pages_.at(command.pages);
  return context_.worker.pages.find_or_add(pages->token, [&] { return pages; })->token;
}

std::uint64_t VirtualMemoryService::serve(const ipc::PagesImport& command) {
  std::shared_ptr<const Pages> pages = context_.worker.pages.find(command.token);
  if (!pages)
    throw Failure(Code::kInvalidValue, "the shared memory has been freed, or is on another broker");
  return pages_.add(command.pages, std::move(pages))->size;
}

}  // namespace ctxbroker::broker
