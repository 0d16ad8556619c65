#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <vector>

#include "clientlib/core/stream.hpp"
#include "clientlib/core/unique_id.hpp"

namespace ctxbroker::core {

/// One rank. Thread-safe.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  struct Pending {
    std::shared_ptr<Communicator> communicator;
    ipc::Operation operation;
    std::shared_ptr<Stream> stream;
  };

  /// Joins, but does not wait for the others.
  Communicator(SessionRef session, const UniqueId& id, std::uint32_t rank, std::uint32_t size);
  Communicator(const Communicator&) = delete;
  ~Communicator() {
    session_->channel.quietly([&] { session_->channel.post(ipc::CommLeave{id_}); });
  }

  [[nodiscard]] std::uint32_t rank() const { return rank_; }
  [[nodiscard]] std::uint32_t size() const { return size_; }

  /// Throws kTimeout, naming the ranks that are missing. `timeout` is what led to `deadline`.
  void wait_for_ranks(std::chrono::milliseconds timeout, Clock::time_point deadline);
  /// Throws this rank's first error, if any.
  void check() { session_->channel.call(ipc::CommStatus{id_}); }
  /// As check(), and says whether all ranks have joined. Asks the broker only if it has news.
  [[nodiscard]] bool poll();

  /// Fails this rank's operations and frees its streams. Later operations do nothing.
  void abort() {
    session_->channel.quietly([&] { session_->channel.call(ipc::CommAbort{id_}); });
  }

  /// An id that every rank derives alike from `salt`, with no word to the others, which may be
  /// dead. The broker of `host` must be alive.
  [[nodiscard]] UniqueId derive_id(std::span<const std::uint32_t> salt, std::uint32_t host);

  /// The end of this rank's last operation on each stream.
  [[nodiscard]] std::vector<Point> ends();

  /// Throws kInvalidValue unless this rank can post it now.
  void check_operation(const ipc::Operation& operation) const;
  /// Checks them all, and then posts them together.
  static void post(std::span<const Pending> operations);

  /// Checks the operation and posts it, or adds it to this thread's group.
  void enqueue(const ipc::Operation& operation, const std::shared_ptr<Stream>& stream);

  // Groups belong to a thread, and nest.

  static void begin_group();
  /// The outermost end posts the group. Without `keep`, drops what came since the matching begin.
  static void end_group(bool keep);
  [[nodiscard]] static bool in_group();

 private:
  struct Group;

  [[nodiscard]] static Group& group();
  void check_pending(const Pending& pending) const;

  SessionRef session_;
  ipc::Id id_ = session_->new_id();
  std::uint32_t rank_;
  std::uint32_t size_;
  IdContents contents_;
  std::map<ipc::Slot, std::uint64_t> ends_;  // Guarded by the channel's lock.
  // The news that the last poll() had seen, doubled, plus its result.
  std::atomic<std::uint64_t> polled_ = ~0ULL;
};

}  // namespace ctxbroker::core
