#include "broker/communicator.hpp"

#include <algorithm>

#include "ipc/operation.hpp"

namespace ctxbroker::broker {
namespace {

using ipc::text;

const char* verb(Communicator::Parting parting) {
  using enum Communicator::Parting;
  return parting == kDeath ? " died" : parting == kAbort ? " aborted" : " left";
}

bool involves(const Meeting& meeting, std::uint32_t rank) {
  return std::ranges::find(meeting.parts, rank, &Meeting::Part::rank) != meeting.parts.end();
}

}  // namespace

/// A rank's duty to arrive at one meeting.
class Communicator::Ticket {
 public:
  Ticket(std::shared_ptr<Communicator> owner, Key key, std::uint32_t rank, std::uint32_t index)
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
  Key key_;
  std::uint32_t rank_, index_;
};

void Communicator::join(std::uint32_t rank, std::uint32_t claimed_size,
                        std::shared_ptr<Mailbox> mailbox) {
  const std::lock_guard lock(mutex_);
  if (joining_failure_) throw Failure(*joining_failure_);
  if (claimed_size != size() || seats_.at(rank).mailbox) {
    const Failure failure =
        claimed_size != size()
            ? Failure(Code::kMismatch, "rank ", rank, " gives the communicator's size as ",
                      claimed_size, ", but an earlier rank gave ", size())
            : Failure(
                  Code::kMismatch, "rank ", rank,
                  " joined twice; give each rank its own number, and each communicator a new id");
    if (joined_ < size()) fail_joining(failure);
    throw Failure(failure);
  }
  seats_[rank].mailbox = std::move(mailbox);
  if (++joined_ < size()) return;
  for (const Seat& seat : seats_) seat.mailbox->announce();
}

void Communicator::fail_joining(const Failure& failure) {
  if (!joining_failure_) joining_failure_ = std::make_shared<Failure>(failure);
  for (const Seat& seat : seats_) {
    if (seat.mailbox) seat.mailbox->announce();
  }
}

std::string Communicator::missing_ranks() const {
  constexpr std::size_t kNamed = 16;
  const std::size_t count = size() - joined_;
  std::string names;
  for (std::size_t rank = 0, named = 0; rank < size() && named < kNamed; ++rank) {
    if (!seats_[rank].mailbox) names += text(named++ > 0 ? ", " : "", rank);
  }
  if (count > kNamed) names += text(" and ", count - kNamed, " more");
  return count == 0 ? "" : text(count == 1 ? "rank " : "ranks ", names);
}

std::string Communicator::missing(std::uint32_t rank) {
  const std::lock_guard lock(mutex_);
  if (joining_failure_) throw Failure(*joining_failure_);
  if (seats_[rank].error) throw Failure(*seats_[rank].error);
  return missing_ranks();
}

Meeting& Communicator::meeting_for(const Key& key) {
  Meeting& meeting = meetings_[key];
  if (!meeting.parts.empty()) return meeting;
  if (key.source != Key::kAll) {
    meeting.parts = {{key.source}, {key.destination}};
  } else {
    meeting.parts.resize(size());
    for (std::uint32_t rank = 0; rank < size(); ++rank) meeting.parts[rank].rank = rank;
  }
  return meeting;
}

Communicator::Posted Communicator::post(std::uint32_t rank, const ipc::Operation& operation) {
  const std::lock_guard lock(mutex_);
  if (joined_ < size()) throw Failure(Code::kProtocol, "the communicator is not complete");
  Seat& seat = seats_[rank];
  const std::uint32_t peer = operation.peer;
  const bool sends = operation.kind == ipc::OperationKind::kSend;
  const bool receives = operation.kind == ipc::OperationKind::kReceive;
  const Key key = sends      ? Key{rank, peer, ++seat.sends[peer]}
                  : receives ? Key{peer, rank, ++seat.receives[peer]}
                             : Key{Key::kAll, Key::kAll, ++seat.collectives};
  const std::uint32_t index = sends ? 0 : receives ? 1 : rank;

  Meeting& meeting = meeting_for(key);
  Meeting::Part& part = meeting.parts[index];
  part.operation = operation;
  part.done = std::make_shared<Mark>();
  if (meeting.first_posted == nullptr) meeting.first_posted = &part;
  if (const Meeting::Part& first = *meeting.first_posted; meeting.failure) {
    stall(part, meeting.failure);
  } else if (!ipc::agree(first.operation, operation)) {
    fail(key, meeting, Code::kMismatch,
         text("rank ", first.rank, " queued ", ipc::describe(first.operation), ", but rank ", rank,
              " queued ", ipc::describe(operation)));
  } else if (parted_ > 0) {
    fail_if_deserted(key, meeting);
  }

  auto ticket = std::make_shared<Ticket>(shared_from_this(), key, rank, index);
  Posted posted{[ticket](Lane& lane) { ticket->use(lane); }, part.done};
  if (is_over(meeting)) meetings_.erase(key);
  return posted;
}

void Communicator::arrive(const Key& key, std::uint32_t index, Lane& lane) {
  EventRef arrival = lane.checkpoint();
  std::unique_lock lock(mutex_);
  const auto found = meetings_.find(key);
  if (found == meetings_.end() || found->second.failure) return;
  found->second.parts[index].arrival = std::move(arrival);
  if (++found->second.arrived < found->second.parts.size()) return;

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

void Communicator::withdraw(const Key& key, std::uint32_t rank) {
  const std::lock_guard lock(mutex_);
  const auto found = meetings_.find(key);
  if (found == meetings_.end()) return;
  fail(key, found->second, Code::kPeerFailed,
       text("rank ", rank, " ended after an error, before its stream got there"));
  if (is_over(found->second)) meetings_.erase(found);
}

void Communicator::part(std::uint32_t rank, Parting parting) {
  const std::lock_guard lock(mutex_);
  Seat& seat = seats_[rank];
  if (parting == Parting::kLeave && seat.error) parting = Parting::kAbort;
  if (!seat.parting) ++parted_;
  seat.parting = parting;
  seat.parted_at = ipc::Clock::now();
  if (joined_ < size()) {
    fail_joining(Failure(Code::kPeerFailed, "rank ", rank, verb(parting), " while waiting for ",
                         missing_ranks(), " to join"));
  }
  for (auto& [key, meeting] : meetings_) {
    fail_if_deserted(key, meeting);
    if (parting == Parting::kAbort && involves(meeting, rank)) {
      fail(key, meeting, Code::kPeerFailed, text("rank ", rank, " aborted it"));
    }
  }
  std::erase_if(meetings_, [&](const auto& entry) { return is_over(entry.second); });
  if (parting != Parting::kAbort) return;
  for (const MarkRef& mark : seat.stalled) mark->issue(nullptr);
  seat.stalled.clear();
}

bool Communicator::has_pending(std::uint32_t rank) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(meetings_, [&](const auto& entry) {
    return !entry.second.failure && involves(entry.second, rank);
  });
}

void Communicator::fail_orphans(ipc::Clock::duration grace) {
  const std::lock_guard lock(mutex_);
  const ipc::Clock::time_point long_ago = ipc::Clock::now() - grace;
  const auto long_dead = [&](const Meeting::Part& part) {
    return seats_[part.rank].parting == Parting::kDeath && seats_[part.rank].parted_at <= long_ago;
  };
  for (auto& [key, meeting] : meetings_) {
    if (std::ranges::all_of(meeting.parts, long_dead)) {
      fail(key, meeting, Code::kPeerFailed, "its ranks died while they waited for each other");
    }
  }
}

void Communicator::fail_if_deserted(const Key& key, Meeting& meeting) {
  for (const Meeting::Part& part : meeting.parts) {
    if (const auto parting = seats_[part.rank].parting; parting && !part.done) {
      fail(key, meeting, Code::kPeerFailed,
           text("rank ", part.rank, verb(*parting), " without queuing its ",
                key.source == Key::kAll ? ipc::describe(meeting.first_posted->operation) : "half"));
      return;
    }
  }
}

void Communicator::fail(const Key& key, Meeting& meeting, Code code, const std::string& cause) {
  if (meeting.failure) return;
  const std::string name = key.source == Key::kAll ? text("collective ", key.sequence)
                                                   : text("transfer ", key.sequence, " from rank ",
                                                          key.source, " to rank ", key.destination);
  meeting.failure = std::make_shared<Failure>(code, name, " failed: ", cause);
  for (const Meeting::Part& part : meeting.parts) {
    if (part.done) stall(part, meeting.failure);
  }
}

void Communicator::stall(const Meeting::Part& part, const FailureRef& failure) {
  Seat& seat = seats_[part.rank];
  if (!seat.error) seat.error = failure;
  seat.stalled.push_back(part.done);
  part.done->stall(failure);
  seat.mailbox->announce();
}

bool Communicator::is_over(const Meeting& meeting) const {
  return meeting.failure && std::ranges::all_of(meeting.parts, [&](const Meeting::Part& part) {
           return part.done || seats_[part.rank].parting;
         });
}

}  // namespace ctxbroker::broker
