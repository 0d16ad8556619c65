#include "broker/collectives/remote/links/byte_exchange.hpp"

#include <algorithm>

namespace ctxbroker::broker::remote {

void ByteExchange::send(std::uint32_t to, Bytes bytes) {
  constexpr std::size_t kPieceBytes = 256 << 10;
  while (!bytes.empty()) {
    const Bytes piece = ipc::take_bytes(bytes, std::min(bytes.size(), kPieceBytes));
    transmit_(to, {piece.begin(), piece.end()});
  }
}

void ByteExchange::send_to_all(Bytes bytes) {
  for (std::uint32_t to = 0; to < size(); ++to) {
    if (to != self_) send(to, bytes);
  }
}

void ByteExchange::receive(std::uint32_t from, std::span<std::byte> bytes) {
  std::unique_lock lock(mutex_);
  Inbox& inbox = inboxes_[from];
  while (!bytes.empty()) {
    changed_.wait(lock, [&] { return cut_ || !inbox.pieces.empty(); });
    if (cut_) throw Failure(*cut_);
    const Bytes piece = Bytes(inbox.pieces.front()).subspan(inbox.taken);
    const std::size_t size = std::min(piece.size(), bytes.size());
    std::ranges::copy(piece.first(size), bytes.begin());
    bytes = bytes.subspan(size);
    inbox.taken += size;
    if (size < piece.size()) continue;
    inbox.pieces.pop_front();
    inbox.taken = 0;
  }
}

void ByteExchange::check() {
  const std::lock_guard lock(mutex_);
  if (cut_) throw Failure(*cut_);
}

void ByteExchange::deliver(std::uint32_t from, Bytes piece) {
  const std::lock_guard lock(mutex_);
  if (!cut_) inboxes_[from].pieces.emplace_back(piece.begin(), piece.end());
  changed_.notify_all();
}

void ByteExchange::cut(const FailureRef& cause) {
  const std::lock_guard lock(mutex_);
  if (!cut_) cut_ = cause;
  changed_.notify_all();
}

}  // namespace ctxbroker::broker::remote
