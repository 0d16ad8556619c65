#include "broker/journal/journal.hpp"

#include <sys/mman.h>

#include <bit>

#include "broker/journal/transaction.hpp"

namespace ctxbroker::broker {
namespace {

constexpr ipc::Token kJournalKey{};
/// The pages of a free cell of this size go back to the system.
constexpr std::size_t kLargeCellBytes = 64 << 10;

ipc::Segment open_memory(DescriptorStore& descriptors, Lease& kept) {
  DescriptorStore::Claim claim = descriptors.claim(kJournalKey);
  if (!claim.descriptor) {
    claim.descriptor = ipc::create_shared_memory("ctxbroker-journal", Journal::kBytes);
    claim.kept = descriptors.keep(kJournalKey, claim.descriptor);
  }
  kept = std::move(claim.kept);
  ipc::Segment memory(claim.descriptor, Journal::kBytes);
  madvise(memory.data(), Journal::kBytes, MADV_DONTDUMP);
  return memory;
}

}  // namespace

Entry::~Entry() { journal_.erase(head_); }

Journal::Journal(DescriptorStore& descriptors) : memory_(open_memory(descriptors, kept_)) {
  for (std::uint64_t offset = 0; offset < totals_.cell_bytes;) {
    Head& head = cell_at(offset);
    if (head.live != 0) {
      inherited_.push_back(wrap(head));
    } else {
      free_.at(head.size_bits).push_back(&head);
    }
    offset += std::uint64_t{1} << head.size_bits;
  }
  std::ranges::sort(inherited_, {}, &Entry::number);
}

Journal::Head& Journal::cell_at(std::uint64_t offset) const {
  return *reinterpret_cast<Head*>(reinterpret_cast<std::byte*>(&totals_ + 1) + offset);
}

Journal::Head& Journal::take_cell(std::size_t size) {
  const auto bits = static_cast<std::uint32_t>(std::bit_width(sizeof(Head) + size - 1));
  const std::lock_guard lock(mutex_);
  if (std::vector<Head*>& spare = free_.at(bits); !spare.empty()) {
    Head* const head = spare.back();
    spare.pop_back();
    return *head;
  }
  const std::uint64_t offset = totals_.cell_bytes;
  const std::uint64_t end = offset + (std::uint64_t{1} << bits);
  if (sizeof totals_ + end > kBytes) {
    throw ipc::Failure(ipc::Code::kLimit, "the code, graphs and queued commands of a broker's ",
                       "sessions may take ", kBytes >> 30, " GiB of addresses");
  }
  cell_at(offset).size_bits = bits;
  totals_.cell_bytes = end;
  return cell_at(offset);
}

EntryRef Journal::add(const Entry::Label& label, std::span<const ipc::Bytes> parts,
                      ipc::Bytes outcome, std::size_t spare) {
  std::size_t body_bytes = spare;
  for (const ipc::Bytes part : parts) body_bytes += part.size();
  Head& head = take_cell(body_bytes + outcome.size());
  head.state.store(0, std::memory_order_relaxed);
  head.body_bytes = body_bytes;
  head.outcome_bytes = static_cast<std::uint32_t>(outcome.size());
  head.number = ++totals_.last_number;
  head.label = label;
  auto* next = reinterpret_cast<std::byte*>(&head + 1);
  for (const ipc::Bytes part : parts) next = std::ranges::copy(part, next).out;
  std::ranges::copy(outcome, next + spare);
  head.live.store(1, std::memory_order_release);
  return wrap(head);
}

EntryRef Journal::wrap(Head& head) {
  return {new Entry(*this, head), [](const Entry* entry) {
            std::unique_ptr<const Entry> erasure(entry);
            if (Transaction::is_open()) Transaction::defer(std::move(erasure));
          }};
}

void Journal::erase(Head& head) {
  head.live.store(0, std::memory_order_release);
  if (const std::size_t size = std::size_t{1} << head.size_bits; size >= kLargeCellBytes) {
    static const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
    const auto start = reinterpret_cast<std::uint64_t>(&head);
    const std::uint64_t first = ipc::round_up(start + sizeof head, page);
    madvise(reinterpret_cast<void*>(first), (start + size - first) / page * page, MADV_REMOVE);
  }
  const std::lock_guard lock(mutex_);
  free_[head.size_bits].push_back(&head);
}

}  // namespace ctxbroker::broker
