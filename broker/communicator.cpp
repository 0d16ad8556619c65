#include "broker/communicator.hpp"

#include <algorithm>

#include "ipc/operation.hpp"

namespace ctxbroker::broker {
namespace {

using ipc::text;

const char* verb(Parting parting) {
  using enum Parting;
  return parting == kDeath ? " died" : parting == kAbort ? " aborted" : " left";
}

std::uint64_t count_for(const std::map<std::uint32_t, std::uint64_t>& counts, std::uint32_t peer) {
  const auto found = counts.find(peer);
  return found == counts.end() ? 0 : found->second;
}

}  // namespace

/// A rank's duty to arrive at one meeting.
class Communicator::Ticket {
 public:
  Ticket(std::shared_ptr<Communicator> owner, MeetingKey key, std::uint32_t rank, std::size_t index)
      : owner_(std::move(owner)), key_(key), rank_(rank), index_(index) {}
  Ticket(const Ticket&) = delete;
  ~Ticket() {
    if (owner_) owner_->withdraw(key_, rank_);
  }

  void use(Lane& lane) {
    owner_->arrive(key_, index_, lane);
    owner_.reset();
  }

 private:
  std::shared_ptr<Communicator> owner_;
  MeetingKey key_;
  std::uint32_t rank_;
  std::size_t index_;
};

void Communicator::attach(std::unique_ptr<Peers> peers) {
  const std::lock_guard lock(mutex_);
  peers_ = std::move(peers);
}

std::optional<Failure> Communicator::objection_to(std::uint32_t rank,
                                                  std::uint32_t claimed_size) const {
  if (claimed_size != size()) return sizes_differ(rank, claimed_size, size());
  if (seats_.at(rank).mailbox || phase_ != Phase::kJoining) return joined_twice(rank);
  if (here_.size() < ipc::kMaxRanks) return std::nullopt;
  return Failure(Code::kLimit, "one broker takes ", ipc::kMaxRanks,
                 " ranks of a communicator; spread them over more brokers");
}

void Communicator::join(std::uint32_t rank, std::uint32_t claimed_size,
                        std::shared_ptr<Mailbox> mailbox) {
  const std::lock_guard lock(mutex_);
  if (joining_failure_) throw Failure(*joining_failure_);
  if (const std::optional<Failure> objection = objection_to(rank, claimed_size)) {
    if (phase_ == Phase::kJoining) fail_joining(*objection);
    throw Failure(*objection);
  }
  seats_[rank].mailbox = std::move(mailbox);
  seats_[rank].enrolled = true;
  here_.insert(std::ranges::lower_bound(here_, rank), rank);
  if (here_.size() == size()) {
    phase_ = Phase::kComplete;
    peers_.reset();
    announce();
  } else if (peers_) {
    peers_->enroll(rank);
  }
}

void Communicator::announce() {
  for (const std::uint32_t rank : here_) seats_[rank].mailbox->announce();
}

void Communicator::fail_joining(const Failure& failure) {
  if (joining_failure_) return;
  joining_failure_ = std::make_shared<Failure>(failure);
  if (peers_) peers_->give_up(joining_failure_);
  announce();
}

std::string Communicator::missing_ranks() const {
  std::vector<bool> missing(size());
  for (std::uint32_t rank = 0; rank < size(); ++rank) missing[rank] = !seats_[rank].enrolled;
  return ipc::name_ranks(missing);
}

Communicator::Status Communicator::status(std::uint32_t rank) {
  const std::lock_guard lock(mutex_);
  if (joining_failure_) throw Failure(*joining_failure_);
  if (seats_[rank].error) throw Failure(*seats_[rank].error);
  return {phase_ == Phase::kComplete, phase_ == Phase::kJoining ? missing_ranks() : ""};
}

ipc::Endpoint Communicator::locate(std::uint32_t rank) {
  const std::lock_guard lock(mutex_);
  if (rank >= size()) throw Failure(Code::kInvalidValue, "there is no rank ", rank);
  return seats_[rank].broker;
}

void Communicator::note_enrolled(const std::vector<bool>& enrolled) {
  const std::lock_guard lock(mutex_);
  for (std::uint32_t rank = 0; rank < size(); ++rank) seats_[rank].enrolled |= enrolled[rank];
}

void Communicator::spread(const std::vector<ipc::Endpoint>& brokers,
                          const std::vector<std::uint32_t>& here) {
  const std::lock_guard lock(mutex_);
  if (joining_failure_) throw Failure(*joining_failure_);
  for (const std::uint32_t rank : here_) {
    if (!std::ranges::binary_search(here, rank)) throw joined_twice(rank);
  }
  if (here != here_) throw Failure(Code::kProtocol, "the rendezvous gave this broker other ranks");
  for (std::uint32_t rank = 0; rank < size(); ++rank) seats_[rank].broker = brokers[rank];
  phase_ = Phase::kConnecting;
}

void Communicator::conclude_joining(const FailureRef& failure) {
  const std::lock_guard lock(mutex_);
  if (phase_ == Phase::kComplete || joining_failure_) return;
  joining_failure_ = failure;
  if (!failure) phase_ = Phase::kComplete;
  announce();
}

bool Communicator::crosses(const MeetingKey& key) const {
  if (key.is_collective()) return here_.size() < size();
  return !seats_[key.source].mailbox || !seats_[key.destination].mailbox;
}

bool Communicator::has_posted(const MeetingKey& key, std::uint32_t rank) const {
  const Tally& tally = seats_[rank].tally;
  if (key.is_collective()) return tally.collectives >= key.sequence;
  return (rank != key.source || count_for(tally.sends, key.destination) >= key.sequence) &&
         (rank != key.destination || count_for(tally.receives, key.source) >= key.sequence);
}

Meeting& Communicator::meeting_for(const MeetingKey& key) {
  Meeting& meeting = meetings_[key];
  if (!meeting.parts.empty()) return meeting;
  if (key.is_collective()) {
    meeting.parts.reserve(here_.size());
    for (const std::uint32_t rank : here_) meeting.parts.push_back({rank});
    return meeting;
  }
  for (const std::uint32_t rank : {key.source, key.destination}) {
    if (seats_[rank].mailbox) meeting.parts.push_back({rank});
  }
  return meeting;
}

Communicator::Posted Communicator::post(std::uint32_t rank, const ipc::Operation& operation) {
  const std::lock_guard lock(mutex_);
  if (phase_ != Phase::kComplete)
    throw Failure(Code::kProtocol, "the communicator is not complete");
  Seat& seat = seats_[rank];
  const auto done = std::make_shared<Mark>();
  if (seat.parting) {
    done->issue(nullptr);
    return {[](Lane& /*lane*/) {}, done};
  }
  const std::uint32_t peer = operation.peer;
  const bool sends = operation.kind == ipc::OperationKind::kSend;
  const bool receives = operation.kind == ipc::OperationKind::kReceive;
  const MeetingKey key = sends      ? MeetingKey{rank, peer, ++seat.tally.sends[peer]}
                         : receives ? MeetingKey{peer, rank, ++seat.tally.receives[peer]}
                                    : MeetingKey{.sequence = ++seat.tally.collectives};
  Meeting& meeting = meeting_for(key);
  const std::size_t index =
      sends      ? 0
      : receives ? meeting.parts.size() - 1
                 : static_cast<std::size_t>(std::ranges::lower_bound(here_, rank) - here_.begin());

  Meeting::Part& part = meeting.parts[index];
  part.operation = operation;
  part.done = done;
  if (meeting.first_posted == nullptr) meeting.first_posted = &part;
  if (const Meeting::Part& first = *meeting.first_posted; meeting.failure) {
    stall(part, meeting.failure);
  } else if (!ipc::agree(first.operation, operation)) {
    fail(key, meeting, Code::kMismatch, disagreement(first.rank, first.operation, rank, operation));
  } else {
    fail_if_hopeless(key, meeting);
  }

  auto ticket = std::make_shared<Ticket>(shared_from_this(), key, rank, index);
  if (is_over(key, meeting)) meetings_.erase(key);
  return {[ticket](Lane& lane) { ticket->use(lane); }, done};
}

void Communicator::arrive(const MeetingKey& key, std::size_t index, Lane& lane) {
  EventRef arrival = lane.checkpoint();
  std::unique_lock lock(mutex_);
  const auto found = meetings_.find(key);
  if (found == meetings_.end() || found->second.failure) return;
  found->second.parts[index].arrival = std::move(arrival);
  found->second.parts[index].arrived = true;
  if (++found->second.arrived < found->second.parts.size()) return;
  if (crosses(key)) {
    found->second.offered = true;
    peers_->offer(key, found->second.parts);
    return;
  }

  // Out of the map, it can no longer be aborted, and every rank's stream stays parked on it.
  auto node = meetings_.extract(found);
  Meeting& meeting = node.mapped();
  lock.unlock();
  try {
    const EventRef end = meeting.issue(lane);
    for (const Meeting::Part& part : meeting.parts) part.done->issue(end);
  } catch (const Failure& failure) {
    if (ipc::is_device_fault(failure.code())) throw;
    lock.lock();
    fail(key, meeting, failure.code(), failure.what());
  }
}

void Communicator::conclude(const MeetingKey& key, const FailureRef& failure) {
  const std::lock_guard lock(mutex_);
  Meeting& meeting = meeting_for(key);
  if (failure) {
    stall_all(meeting, failure);
  } else {
    for (const Meeting::Part& part : meeting.parts) part.done->issue(nullptr);
  }
  if (!failure || is_over(key, meeting)) meetings_.erase(key);
}

void Communicator::withdraw(const MeetingKey& key, std::uint32_t rank) {
  const std::lock_guard lock(mutex_);
  const auto found = meetings_.find(key);
  if (found == meetings_.end()) return;
  fail(key, found->second, Code::kPeerFailed,
       text("rank ", rank, " ended after an error, before its stream got there"));
  if (is_over(key, found->second)) meetings_.erase(found);
}

void Communicator::record_parting(std::uint32_t rank, Parting parting) {
  parted_.insert(rank);
  seats_[rank].parting = parting;
  seats_[rank].parted_at = ipc::Clock::now();
}

void Communicator::part(std::uint32_t rank, Parting parting) {
  const std::lock_guard lock(mutex_);
  Seat& seat = seats_[rank];
  if (parting == Parting::kLeave && seat.error) parting = Parting::kAbort;
  record_parting(rank, parting);
  if (phase_ == Phase::kJoining) {
    const std::string missing = missing_ranks();
    fail_joining(Failure(Code::kPeerFailed, "rank ", rank, verb(parting), " while waiting for ",
                         missing.empty() ? "the others" : missing, " to join"));
  } else if (peers_) {
    peers_->part(rank, parting, seat.tally);
  }
  if (parting == Parting::kAbort) {
    if (!seat.error) {
      seat.error = std::make_shared<Failure>(Code::kPeerFailed, "rank ", rank, " has aborted");
      seat.mailbox->announce();
    }
    for (auto& [key, meeting] : meetings_) {
      fail_if_hopeless(key, meeting);
      if (!key.involves(rank)) continue;
      fail(key, meeting, Code::kPeerFailed, text("rank ", rank, " aborted it"));
    }
    for (const MarkRef& mark : seat.stalled) mark->issue(nullptr);
    seat.stalled.clear();
  }
  fail_hopeless();
}

void Communicator::note_parting(std::uint32_t rank, Parting parting, Tally tally) {
  const std::lock_guard lock(mutex_);
  record_parting(rank, parting);
  seats_[rank].tally = std::move(tally);
  fail_hopeless();
}

void Communicator::sever(const FailureRef& cause) {
  const std::lock_guard lock(mutex_);
  severed_ = cause;
  fail_hopeless();
}

bool Communicator::has_pending(std::uint32_t rank) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(meetings_, [&](const auto& entry) {
    return !entry.second.failure && entry.first.involves(rank);
  });
}

std::string Communicator::describe_wait(std::uint32_t rank) {
  const std::lock_guard lock(mutex_);
  const Seat& seat = seats_[rank];
  if (seat.error && !seat.stalled.empty()) return text("an abort, as ", seat.error->what());
  if (phase_ != Phase::kComplete) {
    if (joining_failure_) return "";
    const std::string missing = missing_ranks();
    return missing.empty() ? "the other brokers to connect" : missing + " to join";
  }
  for (const auto& [key, meeting] : meetings_) {
    if (std::string words = meeting.describe_wait(key, rank); !words.empty()) return words;
  }
  return "";
}

void Communicator::fail_orphans(ipc::Clock::duration grace) {
  const std::lock_guard lock(mutex_);
  const ipc::Clock::time_point long_ago = ipc::Clock::now() - grace;
  const auto long_dead = [&](const Seat& seat) {
    return seat.parting == Parting::kDeath && seat.parted_at <= long_ago;
  };
  const bool all_dead = std::ranges::all_of(seats_, long_dead);
  for (auto& [key, meeting] : meetings_) {
    if (key.is_collective() ? all_dead
                            : long_dead(seats_[key.source]) && long_dead(seats_[key.destination])) {
      fail(key, meeting, Code::kPeerFailed, "its ranks died while they waited for each other");
    }
  }
}

void Communicator::fail_if_hopeless(const MeetingKey& key, Meeting& meeting) {
  if (meeting.failure) return;
  for (const std::uint32_t rank : parted_) {
    if (!key.involves(rank) || has_posted(key, rank)) continue;
    fail(key, meeting, Code::kPeerFailed,
         text("rank ", rank, verb(seats_[rank].parting.value_or(Parting::kLeave)),
              " without queuing its ",
              key.is_collective() ? ipc::describe(meeting.first_posted->operation) : "half"));
    return;
  }
  if (severed_ && crosses(key)) fail(key, meeting, severed_->code(), severed_->what());
}

void Communicator::fail_hopeless() {
  for (auto& [key, meeting] : meetings_) fail_if_hopeless(key, meeting);
  std::erase_if(meetings_, [&](const auto& entry) { return is_over(entry.first, entry.second); });
}

void Communicator::fail(const MeetingKey& key, Meeting& meeting, Code code,
                        const std::string& cause) {
  if (meeting.failure) return;
  const FailureRef failure = key.failure(code, cause);
  if (peers_ && crosses(key)) peers_->veto(key, failure);
  if (!meeting.offered) stall_all(meeting, failure);
}

void Communicator::stall_all(Meeting& meeting, const FailureRef& failure) {
  if (meeting.failure) return;
  meeting.failure = failure;
  for (const Meeting::Part& part : meeting.parts) {
    if (part.done) stall(part, failure);
  }
}

void Communicator::stall(const Meeting::Part& part, const FailureRef& failure) {
  Seat& seat = seats_[part.rank];
  if (seat.parting == Parting::kAbort) return part.done->issue(nullptr);
  if (!seat.error) seat.error = failure;
  seat.stalled.push_back(part.done);
  part.done->stall(failure);
  seat.mailbox->announce();
}

bool Communicator::is_over(const MeetingKey& key, const Meeting& meeting) const {
  return meeting.failure && std::ranges::all_of(meeting.parts, [&](const Meeting::Part& part) {
           return has_posted(key, part.rank) || seats_[part.rank].parting;
         });
}

}  // namespace ctxbroker::broker
