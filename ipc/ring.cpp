#include "ipc/ring.hpp"

namespace ctxbroker::ipc {
namespace {

constexpr std::uint64_t footprint(std::uint64_t size) {
  return sizeof(RecordHeader) + round_up(size, 8);
}
static_assert(footprint(kMaxRecordBytes) <= kRingBytes / 2);

void copy_in(Ring& ring, std::uint64_t at, Bytes from) {
  const std::size_t first = std::min(from.size(), kRingBytes - at % kRingBytes);
  std::copy_n(from.data(), first, &ring.bytes[at % kRingBytes]);
  std::copy_n(from.data() + first, from.size() - first, ring.bytes.data());
}

void copy_out(const Ring& ring, std::uint64_t at, std::span<std::byte> to) {
  const std::size_t first = std::min(to.size(), kRingBytes - at % kRingBytes);
  std::copy_n(&ring.bytes[at % kRingBytes], first, to.data());
  std::copy_n(ring.bytes.data(), to.size() - first, to.data() + first);
}

}  // namespace

bool RingWriter::has_room(std::size_t size) {
  const auto fits = [&] { return next_ + footprint(size) - consumed_ <= kRingBytes; };
  if (fits()) return true;
  // Paired with publish_consumed(): the reader has finished copying the bytes that we reuse.
  consumed_ = ring_.consumed.load();
  return fits();
}

void RingWriter::push(std::uint32_t opcode, Bytes head, Bytes tail) {
  const RecordHeader header{static_cast<std::uint32_t>(head.size() + tail.size()), opcode};
  copy_in(ring_, next_, bytes_of(header));
  copy_in(ring_, next_ + sizeof header, head);
  copy_in(ring_, next_ + sizeof header + head.size(), tail);
  next_ += footprint(header.size);
  // Paired with pop(): a reader that sees the count sees the record. seq_cst, for the Bell.
  ring_.written.store(next_);
  // The reader had these lines last. Fetched now, they are ours by the next push.
  for (std::uint64_t ahead = 64; ahead <= 384; ahead += 64) {
    __builtin_prefetch(&ring_.bytes[(next_ + ahead) % kRingBytes], 1);
  }
}

std::optional<Record> RingReader::pop() {
  if (next_ == written_) written_ = ring_.written.load();
  const std::uint64_t ready = written_ - next_;
  if (ready == 0) return std::nullopt;
  RecordHeader header{};
  copy_out(ring_, next_, std::as_writable_bytes(std::span(&header, 1)));
  if (ready > kRingBytes || header.size > kMaxRecordBytes || footprint(header.size) > ready) {
    throw Failure(Code::kProtocol, "the command ring is corrupt");
  }
  const std::span<std::byte> copy(copy_.data(), header.size);
  copy_out(ring_, next_ + sizeof header, copy);
  next_ += footprint(header.size);
  return Record{header.opcode, copy};
}

bool RingReader::publish_consumed() {
  if (next_ - released_ < kRingBytes / 4) return false;
  released_ = next_;
  ring_.consumed.store(next_);
  return true;
}

}  // namespace ctxbroker::ipc
