#include "broker/memory/variable_heap.hpp"

#include "ipc/memory/address_space.hpp"

namespace ctxbroker::broker {

VariableHeap::VariableHeap(Driver& driver, PageStore& pages, Journal& journal)
    : journal_(journal), heap_(std::make_shared<Heap>(driver, pages, std::make_shared<Account>())) {
  heap_->close();
}

BlockRef VariableHeap::allocate(std::uint64_t size) {
  const std::lock_guard lock(mutex_);
  for (;; add_range(ipc::round_up(size, ipc::kRangeStep))) {
    if (BlockRef block = heap_->allocate(size)) return block;
  }
}

void VariableHeap::add_range(std::uint64_t size) {
  constexpr int kAttempts = 16;  // Another thread may take the addresses first.
  ipc::RangeAdd range{0, size};
  for (int attempt = 1;; ++attempt) {
    try {
      range.address = ipc::AddressReservation::anywhere(size, ipc::kRangeStep).address();
      heap_->add_range(range.address, size);
      break;
    } catch (const Failure& failure) {
      if (failure.code() != Code::kAddressTaken || attempt == kAttempts) throw;
    }
  }
  ranges_.push_back(journal_.add({Entry::Role::kAddresses}, {}, ipc::bytes_of(range), 0));
}

void VariableHeap::restore_range(const EntryRef& entry) {
  const auto range = entry->outcome_as<ipc::RangeAdd>();
  const std::lock_guard lock(mutex_);
  heap_->add_range(range.address, range.size);
  ranges_.push_back(entry);
}

BlockRef VariableHeap::restore(const BlockFacts& facts) {
  const std::lock_guard lock(mutex_);
  return heap_->restore(facts);
}

}  // namespace ctxbroker::broker
