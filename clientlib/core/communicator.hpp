#pragma once

#include <array>
#include <memory>

#include "clientlib/core/stream.hpp"

namespace ctxbroker::core {

/// As large as an ncclUniqueId.
using UniqueId = std::array<std::byte, 128>;
[[nodiscard]] UniqueId generate_unique_id();
/// The secret in an id. Throws kInvalidValue unless generate_unique_id() made it.
[[nodiscard]] ipc::Token token_of(const UniqueId& id);

/// One rank. Thread-safe.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  /// Joins, but does not wait for the others.
  Communicator(SessionRef session, const UniqueId& id, std::uint32_t rank, std::uint32_t size);
  Communicator(const Communicator&) = delete;
  ~Communicator() {
    session_->channel.quietly([&] { session_->channel.post(ipc::CommLeave{id_, 0}); });
  }

  [[nodiscard]] std::uint32_t rank() const { return rank_; }
  [[nodiscard]] std::uint32_t size() const { return size_; }

  /// Throws kTimeout, naming the ranks that are missing.
  void wait_for_ranks(std::chrono::milliseconds timeout);
  /// Throws this rank's first error, if any.
  void check() { session_->channel.call(ipc::CommStatus{id_}); }

  /// Checks the operation and posts it, or adds it to this thread's group.
  void enqueue(const ipc::Operation& operation, const std::shared_ptr<Stream>& stream);

  // Groups belong to a thread, and nest.

  static void begin_group();
  /// The outermost end posts the group. Without `keep`, drops what came since the matching begin.
  static void end_group(bool keep);
  [[nodiscard]] static bool in_group();

 private:
  struct Pending;
  struct Group;

  [[nodiscard]] static Group& group();
  static void post(std::span<const Pending> operations);
  void check_operation(const ipc::Operation& operation) const;

  SessionRef session_;
  ipc::Id id_ = session_->new_id();
  std::uint32_t rank_;
  std::uint32_t size_;
};

}  // namespace ctxbroker::core
