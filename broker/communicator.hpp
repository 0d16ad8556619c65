#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "broker/mailbox.hpp"
#include "broker/meeting.hpp"
#include "broker/peers.hpp"
#include "broker/scheduler.hpp"

namespace ctxbroker::broker {

/// Matches the operations of a group of ranks. Thread-safe.
///
/// A rank *posts* an operation when its command comes in, which fixes its partners. It *arrives*
/// when its stream gets there. The last to arrive issues the operation on its own stream, or, if
/// some partners are on other brokers, offers it to those.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  struct Posted {
    Scheduler::Action arrive;  ///< Destroying it unused fails the operation.
    MarkRef done;              ///< Stalls if the operation fails.
  };

  struct Status {
    bool complete;
    std::string missing;  ///< Names the ranks that have not joined any broker.
  };

  explicit Communicator(std::uint32_t size) : seats_(size) {}

  [[nodiscard]] std::uint32_t size() const { return static_cast<std::uint32_t>(seats_.size()); }

  /// Lets ranks join on other brokers too. Call it before the first join().
  void attach(std::unique_ptr<Peers> peers);

  // For this broker's ranks.

  /// Throws kMismatch or kLimit, and then fails the ranks that are still waiting too.
  void join(std::uint32_t rank, std::uint32_t claimed_size, std::shared_ptr<Mailbox> mailbox);
  /// Throws the rank's first error.
  [[nodiscard]] Status status(std::uint32_t rank);
  /// Where the broker of any rank listens. Empty unless there are several brokers.
  [[nodiscard]] ipc::Endpoint locate(std::uint32_t rank);

  /// The operation must have passed ipc::check_operation().
  [[nodiscard]] Posted post(std::uint32_t rank, const ipc::Operation& operation);

  /// Fails the operations that the rank never posted. After an error, kLeave means kAbort.
  void part(std::uint32_t rank, Parting parting);

  [[nodiscard]] bool has_pending(std::uint32_t rank);
  /// What holds up one of this broker's ranks, for reports. Empty if nothing here does.
  [[nodiscard]] std::string describe_wait(std::uint32_t rank);

  /// Fails the operations whose ranks have all been dead for `grace`: they wait for each other.
  void fail_orphans(ipc::Clock::duration grace);

  // News from the other brokers.

  /// `enrolled` has an entry for each rank.
  void note_enrolled(const std::vector<bool>& enrolled);
  /// All ranks have joined: each on the broker given, and `here` on this one. Throws if joining has
  /// failed here meanwhile.
  void spread(const std::vector<ipc::Endpoint>& brokers, const std::vector<std::uint32_t>& here);
  /// Ends the joining, unless it is over. With no failure, spread() must have succeeded.
  void conclude_joining(const FailureRef& failure);
  /// Ends a meeting: one that was offered and has finished on the device, or any with a failure.
  void conclude(const MeetingKey& key, const FailureRef& failure);
  void note_parting(std::uint32_t rank, Parting parting, Tally tally);
  /// Fails, now and later, the meetings that need another broker and have not been offered.
  void sever(const FailureRef& cause);

 private:
  enum class Phase { kJoining, kConnecting, kComplete };

  struct Seat {
    std::shared_ptr<Mailbox> mailbox;  // Null unless the rank has joined this broker.
    bool enrolled = false;             // On any broker.
    ipc::Endpoint broker;
    std::optional<Parting> parting;
    ipc::Clock::time_point parted_at;
    Tally tally;  // For another broker's rank, known once it has parted.
    FailureRef error;
    std::vector<MarkRef> stalled;
  };

  class Ticket;

  void arrive(const MeetingKey& key, std::size_t index, Lane& lane);
  void withdraw(const MeetingKey& key, std::uint32_t rank);

  // These need the mutex.
  [[nodiscard]] std::optional<Failure> objection_to(std::uint32_t rank,
                                                    std::uint32_t claimed_size) const;
  [[nodiscard]] std::string missing_ranks() const;
  void fail_joining(const Failure& failure);
  void announce();
  void record_parting(std::uint32_t rank, Parting parting);
  [[nodiscard]] bool crosses(const MeetingKey& key) const;
  [[nodiscard]] bool has_posted(const MeetingKey& key, std::uint32_t rank) const;
  [[nodiscard]] Meeting& meeting_for(const MeetingKey& key);
  void fail(const MeetingKey& key, Meeting& meeting, Code code, const std::string& cause);
  void stall_all(Meeting& meeting, const FailureRef& failure);
  void stall(const Meeting::Part& part, const FailureRef& failure);
  void fail_if_hopeless(const MeetingKey& key, Meeting& meeting);
  void fail_hopeless();
  /// Whether it has failed, and no rank can still come to learn that.
  [[nodiscard]] bool is_over(const MeetingKey& key, const Meeting& meeting) const;

  std::mutex mutex_;
  std::vector<Seat> seats_;
  std::vector<std::uint32_t> here_;  // This broker's ranks, in order.
  std::set<std::uint32_t> parted_;
  Phase phase_ = Phase::kJoining;
  FailureRef joining_failure_;
  FailureRef severed_;
  std::map<MeetingKey, Meeting> meetings_;
  std::unique_ptr<Peers> peers_;  // Null once all ranks have joined here.
};

}  // namespace ctxbroker::broker
