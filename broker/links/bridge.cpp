#include "broker/links/bridge.hpp"

#include <algorithm>
#include <utility>

#include "broker/links/crossing.hpp"
#include "ipc/operation.hpp"

namespace ctxbroker::broker::links {
namespace {

/// The meeting before the first collective, at which the brokers connect their fabric.
constexpr MeetingKey kConnecting{};
/// No broker counts this far. The order's clock follows the largest counter, and must not wrap.
constexpr std::uint64_t kMaxCounter = 1ULL << 63;

FailureRef failure_at(const MeetingKey& key, const FailureRef& cause) {
  return key == kConnecting ? cause : key.failure(cause->code(), cause->what());
}

void conclude(const std::weak_ptr<Communicator>& owner, const MeetingKey& key,
              const FailureRef& failure) {
  const std::shared_ptr<Communicator> communicator = owner.lock();
  if (!communicator) return;
  if (key == kConnecting) {
    communicator->conclude_joining(failure);
  } else {
    communicator->conclude(key, failure);
  }
}

}  // namespace

Bridge::Bridge(const Context& context, const ipc::CommJoin& join, std::string libraries,
               std::weak_ptr<Communicator> communicator)
    : context_(context),
      secret_(join.token),
      libraries_(std::move(libraries)),
      communicator_(std::move(communicator)),
      enrollment_(std::make_unique<Enrollment>(context.loop, context.switchboard, join,
                                               static_cast<Observer&>(*this))) {}

void Bridge::enroll(std::uint32_t rank) {
  if (enrollment_) enrollment_->add(rank);
}

void Bridge::give_up(const FailureRef& failure) {
  if (enrollment_) enrollment_->give_up(failure);
}

void Bridge::close() {
  closed_ = true;
  give_up(std::make_shared<Failure>(Code::kMismatch,
                                    "all ranks of this id have joined another broker; give each "
                                    "rank its own number, and each communicator a new id"));
  if (ballots_.contains(kConnecting)) {
    veto(kConnecting, std::make_shared<Failure>(Code::kPeerFailed,
                                                "a broker's ranks left while it was connecting"));
  }
}

bool Bridge::finished() const {
  return closed_ && !enrollment_ && std::ranges::none_of(ballots_, [](const auto& entry) {
           return entry.second.counter != 0 && !entry.second.failed;
         });
}

void Bridge::on_progress(const std::vector<bool>& enrolled) {
  if (const auto communicator = communicator_.lock()) communicator->note_enrolled(enrolled);
}

void Bridge::on_refusal(const FailureRef& failure) {
  conclude(communicator_, kConnecting, failure);
  enrollment_.reset();
  context_.host.post(secret_, [](Bridge& /*perhaps finished*/) {});
}

void Bridge::on_roster(Placement placement, ListenerRef port) {
  enrollment_.reset();
  context_.host.post(secret_, [](Bridge& /*perhaps finished*/) {});
  if (placement.brokers.size() == 1) return;
  placement_ = std::make_shared<Placement>(std::move(placement));
  port_ = std::move(port);
  team_ = context_.host.team_of(placement_->brokers);
  wire_ = std::make_shared<Wire>(
      placement_->self, placement_->brokers.size(),
      [&host = context_.host, secret = secret_](std::uint32_t to, std::vector<std::byte> piece) {
        host.post(secret, [to, piece = std::move(piece)](Bridge& bridge) {
          bridge.send(to, Kind::kData, piece);
        });
      });
  try {
    start_connecting();
    for (const EarlyMessage& early : std::exchange(early_, {}))
      hear(early.from, {secret_, early.kind, early.body});
  } catch (const Failure& failure) {
    veto(kConnecting, std::make_shared<Failure>(failure));
  }
}

void Bridge::start_connecting() {
  for (const Member& broker : placement_->brokers) {
    if (broker.key != context_.switchboard.key()) context_.switchboard.link(broker, secret_);
  }
  std::vector<ipc::Endpoint> listeners;
  std::vector<std::uint32_t> here;
  for (std::uint32_t rank = 0; rank < placement_->broker_of.size(); ++rank) {
    listeners.push_back(placement_->brokers[placement_->broker_of[rank]].listener);
    if (placement_->broker_of[rank] == placement_->self) here.push_back(rank);
  }
  const std::shared_ptr<Communicator> communicator = communicator_.lock();
  if (!communicator || here.empty()) {
    throw Failure(Code::kPeerFailed, "a broker's ranks left just as the last rank joined");
  }
  communicator->spread(listeners, here);
  offer(kConnecting, {{here.front(), {.kind = ipc::OperationKind::kBarrier}}});
}

void Bridge::offer(const MeetingKey& key, std::vector<Meeting::Part> parts) {
  Ballot& ballot = ballots_[key];
  if (ballot.failed) return;
  if (severed_) return fail(key, ballot, failure_at(key, severed_));
  const Ready ready{key, parts.front().operation, parts.front().rank};
  if (const char* obstacle = obstacle_to_crossing(ready.operation, placement_->broker_of.size())) {
    return veto(key, key.failure(Code::kLimit, obstacle));
  }
  ballot.parts = std::move(parts);
  tell(key, Kind::kReady, ipc::bytes_of(ready));
  note_ready(placement_->self, ready);
}

void Bridge::note_ready(std::uint32_t broker, const Ready& ready) {
  const MeetingKey& key = ready.key;
  Ballot& ballot = ballots_[key];
  if (ballot.failed || !ballot.ready.insert(broker).second) return;
  if (!ballot.first) ballot.first = ready;
  if (const Ready first = *ballot.first; !ipc::agree(first.operation, ready.operation)) {
    return veto(key,
                key.failure(Code::kMismatch,
                            disagreement(static_cast<std::uint32_t>(first.rank), first.operation,
                                         static_cast<std::uint32_t>(ready.rank), ready.operation)));
  }
  if (ballot.ready.size() < voters(key)) return;
  ballot.counter = context_.order.propose({secret_, key}, job_for(key, std::move(ballot.parts)));
  const Proposal proposal{key, ballot.counter};
  tell(key, Kind::kProposal, ipc::bytes_of(proposal));
  note_proposal(placement_->self, proposal);
}

void Bridge::note_proposal(std::uint32_t broker, const Proposal& proposal) {
  Ballot& ballot = ballots_[proposal.key];
  if (ballot.failed || !ballot.proposed.insert(broker).second) return;
  ballot.largest = std::max(ballot.largest, proposal.counter);
  if (ballot.proposed.size() < voters(proposal.key)) return;
  ballot.decided = true;
  context_.order.decide({secret_, proposal.key}, ballot.counter, ballot.largest);
}

Courier::Job Bridge::job_for(const MeetingKey& key, std::vector<Meeting::Part> parts) const {
  return [key, parts = std::move(parts), context = context_, secret = secret_,
          libraries = key == kConnecting ? libraries_ : "", communicator = communicator_,
          placement = placement_, team = team_, wire = wire_] {
    FailureRef failure;
    std::shared_ptr<Fabric> fabric;
    try {
      wire->check();
      Workbench& bench = context.courier.workbench();
      if (key == kConnecting) {
        team->connect(*wire, context.fabrics, libraries);
      } else {
        fabric = team->fabric();
        cross(parts, *placement, bench, *fabric, wire);
      }
    } catch (...) {
      // The other brokers may be spinning for this one, which only an abort can end.
      const auto cause = std::make_shared<const Failure>(Failure::current());
      failure = failure_at(key, cause);
      wire->cut(cause);
      context.host.post(
          secret, [cause](Bridge& bridge) { bridge.context_.host.disband(*bridge.team_, cause); });
      if (fabric) {
        fabric->abort();
        drain(context.courier.workbench());  // The ranks may free their memory once they are told.
      }
    }
    conclude(communicator, key, failure);
    // A veto that the communicator sent before that still finds the ballot, and comes too late.
    context.host.post(secret, [key](Bridge& bridge) { bridge.ballots_.erase(key); });
  };
}

void Bridge::veto(const MeetingKey& key, const FailureRef& failure) {
  Ballot& ballot = ballots_[key];
  if (ballot.failed || ballot.counter != 0) return;
  std::vector<std::byte> body;
  ipc::append(body, ipc::bytes_of(key));
  append(body, *failure);
  tell(key, Kind::kVeto, body);
  fail(key, ballot, failure);
}

void Bridge::fail(const MeetingKey& key, Ballot& ballot, const FailureRef& failure) {
  if (ballot.failed || ballot.decided) return;
  if (ballot.counter != 0) context_.order.withdraw({secret_, key}, ballot.counter);
  ballot = {.failed = true};
  conclude(communicator_, key, failure);
}

void Bridge::part(std::uint32_t rank, Parting parting, const Tally& tally) {
  std::vector<std::byte> body;
  ipc::append(body, ipc::bytes_of(Parted{rank, parting, tally.collectives,
                                         static_cast<std::uint32_t>(tally.sends.size()),
                                         static_cast<std::uint32_t>(tally.receives.size())}));
  for (const auto* counts : {&tally.sends, &tally.receives}) {
    for (const auto& [peer, count] : *counts)
      ipc::append(body, ipc::bytes_of(PeerCount{peer, count}));
  }
  tell({}, Kind::kParted, body);
}

void Bridge::note_parted(std::uint32_t broker, Bytes body) {
  const auto parted = ipc::take<Parted>(body);
  if (parted.rank >= placement_->broker_of.size() || placement_->broker_of[parted.rank] != broker) {
    throw Failure(Code::kProtocol, "it spoke for another broker's rank");
  }
  Tally tally{parted.collectives};
  for (std::uint64_t i = 0; i < std::uint64_t{parted.send_peers} + parted.receive_peers; ++i) {
    const auto [peer, count] = ipc::take<PeerCount>(body);
    (i < parted.send_peers ? tally.sends : tally.receives)[static_cast<std::uint32_t>(peer)] =
        count;
  }
  if (const auto communicator = communicator_.lock())
    communicator->note_parting(parted.rank, parted.parting, std::move(tally));
}

void Bridge::hear(const BrokerKey& from, const Message& message) {
  Bytes body = message.body;
  if (enrollment_) return early_.push_back({from, message.kind, {body.begin(), body.end()}});
  const std::optional<std::uint32_t> broker = index_of(from);
  if (!broker || severed_) return;
  switch (message.kind) {
    case Kind::kReady: {
      const auto ready = ipc::take<Ready>(body);
      checked(ready.key, *broker);
      std::ignore = ipc::describe(ready.operation);  // Throws if it makes no sense.
      return note_ready(*broker, ready);
    }
    case Kind::kProposal: {
      const auto proposal = ipc::take<Proposal>(body);
      checked(proposal.key, *broker);
      if (proposal.counter > kMaxCounter)
        throw Failure(Code::kProtocol, "its counter is too large");
      return note_proposal(*broker, proposal);
    }
    case Kind::kVeto: {
      const auto key = ipc::take<MeetingKey>(body);
      return fail(key, ballots_[checked(key, *broker)], take_failure(body));
    }
    case Kind::kParted:
      return note_parted(*broker, body);
    case Kind::kSevered:
      return context_.host.disband(*team_, take_failure(body));
    case Kind::kData:
      return wire_->deliver(*broker, body);
    default:
      throw Failure(Code::kProtocol, "it spoke out of turn");
  }
}

FailureRef Bridge::loss_of(const BrokerKey& broker, const std::string& cause) const {
  const std::optional<std::uint32_t> index = index_of(broker);
  if (!index) return nullptr;
  std::vector<bool> lost(placement_->broker_of.size());
  for (std::size_t rank = 0; rank < lost.size(); ++rank)
    lost[rank] = placement_->broker_of[rank] == *index;
  return std::make_shared<Failure>(Code::kPeerFailed, "the broker of ", ipc::name_ranks(lost),
                                   " at ", placement_->brokers[*index].listener.name(),
                                   " was lost: ", cause);
}

void Bridge::sever(const FailureRef& cause) {
  if (severed_) return;
  severed_ = cause;
  tell({}, Kind::kSevered, body_of(*cause));
  wire_->cut(cause);
  for (auto& [key, ballot] : ballots_) fail(key, ballot, failure_at(key, cause));
  if (const auto communicator = communicator_.lock()) communicator->sever(cause);
}

std::optional<std::uint32_t> Bridge::index_of(const BrokerKey& broker) const {
  if (!placement_ || broker == context_.switchboard.key()) return std::nullopt;
  const std::vector<Member>& brokers = placement_->brokers;
  const auto found = std::ranges::lower_bound(brokers, broker, {}, &Member::key);
  if (found == brokers.end() || found->key != broker) return std::nullopt;
  return static_cast<std::uint32_t>(found - brokers.begin());
}

std::size_t Bridge::voters(const MeetingKey& key) const {
  return key.is_collective() ? placement_->brokers.size() : 2;
}

const MeetingKey& Bridge::checked(const MeetingKey& key, std::uint32_t broker) const {
  const std::vector<std::uint32_t>& broker_of = placement_->broker_of;
  const bool valid = key.is_collective()
                         ? key.destination == MeetingKey::kAll
                         : std::max(key.source, key.destination) < broker_of.size() &&
                               std::minmax(broker_of[key.source], broker_of[key.destination]) ==
                                   std::minmax(broker, placement_->self);
  if (!valid) throw Failure(Code::kProtocol, "it named a meeting of other brokers");
  return key;
}

void Bridge::tell(const MeetingKey& key, Kind kind, Bytes body) {
  if (key.is_collective()) {
    for (std::uint32_t broker = 0; broker < placement_->brokers.size(); ++broker)
      send(broker, kind, body);
  } else {
    for (const std::uint32_t rank : {key.source, key.destination})
      send(placement_->broker_of[rank], kind, body);
  }
}

void Bridge::send(std::uint32_t broker, Kind kind, Bytes body) {
  if (broker != placement_->self)
    context_.switchboard.send(placement_->brokers[broker].key, {secret_, kind, body});
}

}  // namespace ctxbroker::broker::links
