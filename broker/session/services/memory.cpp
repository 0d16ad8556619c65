#include "broker/session/services/memory.hpp"

#include "ipc/memory/address_space.hpp"
#include "ipc/segment.hpp"

namespace ctxbroker::broker {

MemoryService::MemoryService(const SessionContext& context)
    : context_(context),
      account_(context.client.terms.account()),
      heap_(std::make_shared<Heap>(context.worker.driver, account_)) {}

ipc::Done MemoryService::serve(const ipc::RangeAdd& command) {
  heap_->add_range(command.address, command.size);
  noted_ranges_.push_back(context_.worker.reserved_ranges.note(command.address, command.size));
  return {};
}

ipc::Placement MemoryService::serve(const ipc::Allocate& command) {
  if (command.size == 0) throw Failure(Code::kInvalidValue, "cannot allocate 0 bytes");
  context_.sequencer.poll();
  const BlockRef block = allocate(command);
  if (!block) return {.range_needed = ipc::round_up(command.size, ipc::kPageBytes)};
  return add(block->address, block);
}

BlockRef MemoryService::allocate(const ipc::Allocate& command) {
  Driver& driver = context_.worker.driver;
  try {
    if (command.size > driver.device().memory_bytes) throw Failure(Code::kOutOfMemory, "too large");
    if (command.exportable == 0 || !driver.device().shares_with_cuda) {
      return heap_->allocate(command.size);
    }
    // Whole pages, or the other process would see the neighbours in the driver's own slab.
    const std::uint64_t size = ipc::round_up(command.size, ipc::kPageBytes);
    Lease charge = account_->charge(size);
    SharedWithCuda memory = driver.create_exportable(size);
    memory.size = command.size;
    BlockRef block = adopt(std::move(memory), std::move(charge));
    return context_.worker.cuda_blocks.find_or_add(block->cuda_handle.value(),
                                                   [&] { return block; });
  } catch (const Failure& failure) {
    if (failure.code() != Code::kOutOfMemory) throw;
    const DeviceMemory memory = visible_memory(driver.memory());
    throw Failure(Code::kOutOfMemory, "out of device memory: ", command.size, " bytes asked for, ",
                  memory.free >> 20, " of ", memory.total >> 20, " MiB free",
                  account_->tightest() != nullptr ? " under the job's --memory limit, " : ", ",
                  account_->bytes() >> 20, " MiB held by this session");
  }
}

DeviceMemory MemoryService::visible_memory(DeviceMemory memory) const {
  const Account* const job = account_->tightest();
  if (job == nullptr) return memory;
  return {std::min(memory.free, job->room()), context_.client.terms.memory_bytes()};
}

BlockRef MemoryService::adopt(SharedWithCuda memory, Lease charge) {
  // The charge does not wait for the deferred_release, or freeing would leave a job at its limit
  // for seconds.
  Lease both = std::make_shared<std::pair<Lease, Lease>>(
      std::move(charge), context_.worker.deferred_release.adopt(std::move(memory.lease)));
  return std::make_shared<Block>(Block{.address = memory.address,
                                       .size = memory.size,
                                       .cuda_handle = memory.handle,
                                       .lease = std::move(both)});
}

ipc::Placement MemoryService::add(Address address, const BlockRef& block, Lease lease) {
  if (regions_.size() >= ipc::kMaxObjects) {
    throw Failure(Code::kLimit, "a session may have ", ipc::kMaxObjects, " allocations");
  }
  const auto [region, added] =
      regions_.emplace(address, Region{block->size, block, std::move(lease)});
  if (!added) ++region->second.opens;
  return {address, block->size};
}

const BlockRef& MemoryService::block_at(Address address) const {
  const auto found = regions_.find(address);
  if (found == regions_.end() || !found->second.block) {
    throw Failure(Code::kInvalidValue, "no allocation of this session starts at ",
                  ipc::hex(address));
  }
  return found->second.block;
}

void MemoryService::serve(const ipc::Free& command) {
  const auto found = regions_.find(command.address);
  if (found == regions_.end() || (!found->second.block && !found->second.lease)) {
    throw Failure(Code::kProtocol, "there is nothing to free at ", ipc::hex(command.address));
  }
  if (--found->second.opens > 0) return;
  const Region& region = found->second;
  if (region.pinned) context_.client.activity.pinned_bytes -= region.size;
  // A pair ends its second first, so the bytes count as retiring until they are back.
  auto retired = std::make_shared<std::pair<Lease, Region>>(
      account_->note_retiring(region.pinned ? 0 : region.size), region);
  context_.sequencer.retire(retired);
  regions_.erase(found);
}

Later<ipc::Done> MemoryService::serve(const ipc::PinnedMap& command) {
  const std::optional<ipc::Message> message = context_.socket.receive();
  if (!message || !message->fd || !ipc::is_page_range(command.address, command.size)) {
    throw Failure(Code::kProtocol, "pinned memory came without its descriptor or its addresses");
  }
  auto reservation = ipc::AddressReservation::at(command.address, command.size);
  if (!reservation) throw Failure(Code::kAddressTaken, "the broker uses these addresses");
  auto segment = std::make_shared<ipc::Segment>(message->fd, command.size, command.address);
  reservation->hand_over();
  auto pieces = std::make_shared<std::vector<Lease>>();
  const auto pin = [=, &worker = context_.worker](const DrainTerms& terms) {
    const Address end = command.address + command.size;
    for (Address at = command.address, next = 0; at < end && !terms.stop.stop_requested();
         at = next) {
      next = std::min(end, ipc::round_up(at + 1, kPinnedPieceBytes));
      pieces->push_back(worker.deferred_release.adopt(worker.driver.pin(at, next - at), segment));
    }
  };
  return {pin, [=, this] {
            regions_.emplace(command.address,
                             Region{.size = command.size, .lease = pieces, .pinned = true});
            context_.client.activity.pinned_bytes += command.size;
            return ipc::Done{};
          }};
}

ipc::Token MemoryService::serve(const ipc::Export& command) {
  const BlockRef& block = block_at(command.address);
  return context_.worker.blocks.find_or_add(block->token, [&] { return block; })->token;
}

ipc::Placement MemoryService::serve(const ipc::Import& command) {
  const BlockRef block = context_.worker.blocks.find(command.token);
  if (!block) {
    throw Failure(Code::kNotFound, "the IPC handle has expired or is from another broker; keep ",
                  "the buffer until the handle has been opened");
  }
  return open(block);
}

ipc::Placement MemoryService::open(const BlockRef& block) {
  if (!block->pages) return add(block->address, block);
  std::optional<Heap::Mapping> mapping = heap_->map(block->pages);
  if (!mapping) return {.range_needed = block->pages->size};
  return add(mapping->address + block->offset, block, std::move(mapping->lease));
}

ipc::CudaHandle MemoryService::serve(const ipc::ExportToCuda& command) {
  const std::optional<ipc::CudaHandle>& handle = block_at(command.address)->cuda_handle;
  if (!handle) {
    throw Failure(Code::kInvalidValue,
                  "only a buffer allocated as exportable has a CUDA IPC handle");
  }
  return *handle;
}

ipc::Placement MemoryService::serve(const ipc::ImportFromCuda& command) {
  // A context cannot open its own handles, so those of other clients are found here.
  return open(context_.worker.cuda_blocks.find_or_add(command.handle, [&] {
    return adopt(context_.worker.driver.open_exported(command.handle), nullptr);
  }));
}

ipc::MemoryQuery::Reply MemoryService::serve(const ipc::MemoryQuery& /*command*/) {
  context_.sequencer.poll();
  // Before the free memory is read, so that bytes which come back meanwhile are not missed.
  const Account* const job = account_->tightest();
  const ReclaimableMemory::Totals pending =
      context_.worker.reclaimable_memory.of_others(*account_, job);
  const DeviceMemory device = context_.worker.driver.memory();
  const DeviceMemory memory = visible_memory(device);
  std::uint64_t free_soon = device.free + pending.bytes;
  if (job != nullptr) free_soon = std::min(free_soon, job->room() + pending.bytes_under_limit);
  return {.free = memory.free,
          .total = memory.total,
          .session = account_->bytes(),
          .broker = context_.worker.account->bytes(),
          .sessions = context_.worker.sessions,
          .retiring = account_->retiring_bytes(),
          .free_soon = free_soon,
          .just_died = pending.just_died && free_soon > memory.free ? 1U : 0U};
}

void MemoryService::check(Address address, std::uint64_t size) const {
  if (ipc::covers(regions_, address, size)) return;
  throw Failure(Code::kInvalidValue, "the ", size, " bytes at ", ipc::hex(address),
                " are not all memory of this session");
}

void MemoryService::add_variable(const ipc::Placement& variable) {
  const auto [region, added] = regions_.emplace(variable.address, Region{variable.size});
  if (!added) ++region->second.opens;
}

void MemoryService::remove_variable(Address address) {
  if (--regions_.at(address).opens == 0) regions_.erase(address);
}

}  // namespace ctxbroker::broker
