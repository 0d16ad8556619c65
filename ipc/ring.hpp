// The command ring: variable-size records from one writer to one reader.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "ipc/base/bytes.hpp"

namespace ctxbroker::ipc {

inline constexpr std::size_t kRingBytes = 1 << 20;
/// The most that may follow a record's header.
inline constexpr std::size_t kMaxRecordBytes = 68 << 10;

/// The counters are in bytes, and only grow.
struct Ring {
  alignas(128) std::atomic<std::uint64_t> written;   // Stored by the client.
  alignas(128) std::atomic<std::uint64_t> consumed;  // Stored by the broker.
  alignas(128) std::array<std::byte, kRingBytes> bytes;
};
static_assert(std::atomic<std::uint64_t>::is_always_lock_free && offsetof(Ring, bytes) == 256);

struct RecordHeader {
  std::uint32_t size;  ///< Of what follows. The next record starts at a multiple of 8.
  std::uint32_t opcode;
};

/// Not thread-safe. A writer that is killed leaves no part of a record visible.
class RingWriter {
 public:
  explicit RingWriter(Ring& ring) : ring_(ring) {}

  /// Whether a record of `size` bytes fits now.
  [[nodiscard]] bool has_room(std::size_t size);

  /// Publishes `head` and `tail` as one record. has_room() must have returned true.
  void push(std::uint32_t opcode, Bytes head, Bytes tail);

 private:
  Ring& ring_;
  std::uint64_t next_ = 0;
  std::uint64_t consumed_ = 0;  // Cached, to leave the reader's cache line alone.
};

struct Record {
  std::uint32_t opcode;
  Bytes bytes;
};

/// Not thread-safe. Trusts nothing in the ring: the writer may change any byte at any time.
class RingReader {
 public:
  /// Goes on from an earlier reader's position(), which must not have handed back more than that.
  explicit RingReader(Ring& ring, std::uint64_t position = 0)
      : ring_(ring),
        next_(position),
        written_(position),
        released_(ring.consumed.load()),
        copy_(kMaxRecordBytes) {}

  /// Where the next record starts.
  [[nodiscard]] std::uint64_t position() const { return next_; }

  [[nodiscard]] bool empty() const { return next_ == written_ && ring_.written.load() == next_; }

  /// A private copy of the next record, valid until the next call. Throws kProtocol.
  [[nodiscard]] std::optional<Record> pop();

  /// Hands the space of popped records back once it is a quarter of the ring. A writer with no
  /// room is always further ahead than that. Returns whether it did, so that it may be woken.
  [[nodiscard]] bool publish_consumed();

 private:
  Ring& ring_;
  std::uint64_t next_;
  std::uint64_t written_;
  std::uint64_t released_;
  std::vector<std::byte> copy_;
};

}  // namespace ctxbroker::ipc
