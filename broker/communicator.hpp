#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "broker/mailbox.hpp"
#include "broker/meeting.hpp"
#include "broker/scheduler.hpp"

namespace ctxbroker::broker {

/// Matches the operations of a group of ranks. Thread-safe.
///
/// A rank *posts* an operation when its command comes in, which fixes its partners. It *arrives*
/// when its stream gets there. The last to arrive issues the operation on its own stream.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  struct Posted {
    Scheduler::Action arrive;  ///< Destroying it unused fails the operation.
    MarkRef done;              ///< Stalls if the operation fails.
  };

  enum class Parting {
    kLeave,  ///< What the rank has posted still runs.
    kAbort,  ///< It fails, and the rank's stalled streams go on.
    kDeath,  ///< As kLeave, but nothing ever frees the streams.
  };

  explicit Communicator(std::uint32_t size) : seats_(size) {}

  [[nodiscard]] std::uint32_t size() const { return static_cast<std::uint32_t>(seats_.size()); }

  /// Throws kMismatch, and then fails the ranks that are still waiting too.
  void join(std::uint32_t rank, std::uint32_t claimed_size, std::shared_ptr<Mailbox> mailbox);

  /// Names the ranks that have not joined; empty once all have. Throws the rank's first error.
  [[nodiscard]] std::string missing(std::uint32_t rank);

  /// The operation must have passed ipc::check_operation().
  [[nodiscard]] Posted post(std::uint32_t rank, const ipc::Operation& operation);

  /// Fails the operations that the rank never posted. After an error, kLeave means kAbort.
  void part(std::uint32_t rank, Parting parting);

  [[nodiscard]] bool has_pending(std::uint32_t rank);

  /// Fails the operations whose ranks have all been dead for `grace`: they wait for each other.
  void fail_orphans(ipc::Clock::duration grace);

 private:
  /// Collectives have kAll as both ends.
  struct Key {
    static constexpr std::uint32_t kAll = ~0U;
    std::uint32_t source, destination;
    std::uint64_t sequence;
    auto operator<=>(const Key&) const = default;
  };

  struct Seat {
    std::shared_ptr<Mailbox> mailbox;  // Null until the rank joins.
    std::optional<Parting> parting;
    ipc::Clock::time_point parted_at;
    std::uint64_t collectives = 0;
    std::map<std::uint32_t, std::uint64_t> sends, receives;
    FailureRef error;
    std::vector<MarkRef> stalled;
  };

  class Ticket;

  void arrive(const Key& key, std::uint32_t index, Lane& lane);
  void withdraw(const Key& key, std::uint32_t rank);

  // These need the mutex.
  [[nodiscard]] std::string missing_ranks() const;
  void fail_joining(const Failure& failure);
  [[nodiscard]] Meeting& meeting_for(const Key& key);
  void fail(const Key& key, Meeting& meeting, Code code, const std::string& cause);
  void stall(const Meeting::Part& part, const FailureRef& failure);
  void fail_if_deserted(const Key& key, Meeting& meeting);
  /// Whether it has failed, and no rank can still come to learn that.
  [[nodiscard]] bool is_over(const Meeting& meeting) const;

  std::mutex mutex_;
  std::vector<Seat> seats_;
  std::size_t joined_ = 0;
  std::size_t parted_ = 0;
  FailureRef joining_failure_;
  std::map<Key, Meeting> meetings_;
};

}  // namespace ctxbroker::broker
