#include "broker/driver/cuda/output/print_reader.hpp"

#include <atomic>
#include <chrono>
#include <thread>

#include "broker/driver/cuda/output/print_format.hpp"
#include "broker/driver/output_text.hpp"

namespace ctxbroker::broker::cuda {
namespace {

using Clock = std::chrono::steady_clock;
using kernels::kPrintRingBytes;

/// A thread that has begun a record waits for nothing, so only a fault keeps it from finishing.
constexpr auto kWriterPatience = std::chrono::milliseconds(500);

/// Moves `size` bytes out of the ring, and leaves zeros.
void extract(kernels::PrintRing& ring, unsigned long long position, std::uint32_t size,
             std::vector<std::byte>& record) {
  record.clear();
  while (record.size() < size) {
    const auto rest = std::span(ring.bytes).subspan((position + record.size()) % kPrintRingBytes);
    const auto part = rest.first(std::min(rest.size(), size - record.size()));
    ipc::append(record, std::as_bytes(part));
    std::ranges::fill(part, 0);
  }
}

}  // namespace

// A running kernel's unfinished record may lie before those of a kernel that has finished.
std::uint32_t PrintReader::await_record(unsigned long long position) {
  const std::atomic_ref header(
      *reinterpret_cast<std::uint32_t*>(&ring_.bytes[position % kPrintRingBytes / 4 * 4]));
  for (Clock::time_point deadline;; std::this_thread::yield()) {
    // Acquire, paired with the handler's fence: the record's bytes are there.
    const std::uint32_t size = header.load(std::memory_order_acquire);
    if (size >= 2 * sizeof size && size <= kPrintRingBytes && size % sizeof size == 0) return size;
    if (std::atomic_ref(ring_.finished_bytes).load() <= position || position == abandoned_)
      return 0;
    if (deadline == Clock::time_point()) deadline = Clock::now() + kWriterPatience;
    if (Clock::now() > deadline) abandoned_ = position;
  }
}

std::string PrintReader::take() {
  const std::atomic_ref consumed(ring_.consumed_bytes);
  const std::atomic_ref dropped(ring_.dropped);
  if (std::atomic_ref(ring_.finished_bytes).load() == consumed.load() && dropped.load() == 0)
    return {};

  const std::lock_guard lock(mutex_);
  std::string text;
  std::vector<std::byte> record;
  // The writers get the room back only at the end, so a kernel that keeps printing cannot keep the
  // caller here.
  const unsigned long long start = consumed.load();
  unsigned long long position = start;
  while (position - start < kPrintRingBytes) {
    const std::uint32_t size = await_record(position);
    if (size == 0) break;
    extract(ring_, position, size, record);
    format_print(ipc::Bytes(record).subspan(sizeof size), text, kMaxTextBytes);
    position += size;
  }
  consumed.store(position);
  if (dropped.exchange(0) != 0 || text.size() >= kMaxTextBytes) note_dropped_prints(text);
  return text;
}

}  // namespace ctxbroker::broker::cuda
