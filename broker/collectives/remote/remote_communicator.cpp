#include "broker/collectives/remote/remote_communicator.hpp"

#include <algorithm>
#include <utility>

#include "broker/collectives/remote/run_remote_operation.hpp"
#include "ipc/commands/operation.hpp"

namespace ctxbroker::broker::remote {
namespace {

/// The operation before the first collective, at which the brokers connect their fabric.
constexpr OperationKey kConnecting{};
/// No broker counts this far. The order's clock follows the largest counter, and must not wrap.
constexpr std::uint64_t kMaxCounter = 1ULL << 63;

FailureRef failure_at(const OperationKey& key, const FailureRef& cause) {
  return key == kConnecting ? cause : key.failure(cause->code(), cause->what());
}

void conclude(const std::weak_ptr<Communicator>& owner, const OperationKey& key,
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

RemoteCommunicator::RemoteCommunicator(const Context& context, const ipc::CommJoin& join,
                                       std::string libraries,
                                       std::weak_ptr<Communicator> communicator)
    : context_(context),
      secret_(join.token),
      libraries_(std::move(libraries)),
      communicator_(std::move(communicator)),
      rendezvous_client_(std::make_unique<RendezvousClient>(context.loop, context.link_table, join,
                                                            static_cast<Observer&>(*this))) {}

void RemoteCommunicator::enroll(std::uint32_t rank) {
  if (rendezvous_client_) rendezvous_client_->add(rank);
}

void RemoteCommunicator::give_up(const FailureRef& failure) {
  if (rendezvous_client_) rendezvous_client_->give_up(failure);
}

void RemoteCommunicator::close() {
  closed_ = true;
  give_up(std::make_shared<Failure>(Code::kMismatch,
                                    "all ranks of this id have joined another broker; give each "
                                    "rank its own number, and each communicator a new id"));
  if (agreements_.contains(kConnecting)) {
    veto(kConnecting, std::make_shared<Failure>(Code::kPeerFailed,
                                                "a broker's ranks left while it was connecting"));
  }
}

bool RemoteCommunicator::finished() const {
  return closed_ && !rendezvous_client_ && std::ranges::none_of(agreements_, [](const auto& entry) {
           return entry.second.counter != 0 && !entry.second.failed;
         });
}

void RemoteCommunicator::on_progress(const std::vector<bool>& enrolled) {
  if (const auto communicator = communicator_.lock()) communicator->note_enrolled(enrolled);
}

void RemoteCommunicator::on_refusal(const FailureRef& failure) {
  conclude(communicator_, kConnecting, failure);
  rendezvous_client_.reset();
  context_.owner.run_on_loop(secret_, [](RemoteCommunicator& /*perhaps finished*/) {});
}

void RemoteCommunicator::on_roster(RankLocations locations, ListenerRef port) {
  rendezvous_client_.reset();
  context_.owner.run_on_loop(secret_, [](RemoteCommunicator& /*perhaps finished*/) {});
  if (locations.brokers.size() == 1) return;
  locations_ = std::make_shared<RankLocations>(std::move(locations));
  port_ = std::move(port);
  broker_group_ = context_.owner.broker_group_of(locations_->brokers);
  exchange_ = std::make_shared<ByteExchange>(
      locations_->self, locations_->brokers.size(),
      [&owner = context_.owner, secret = secret_](std::uint32_t to, std::vector<std::byte> piece) {
        owner.run_on_loop(secret, [to, piece = std::move(piece)](RemoteCommunicator& remote) {
          remote.send(to, Kind::kData, piece);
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

void RemoteCommunicator::start_connecting() {
  for (const BrokerContact& broker : locations_->brokers) {
    if (broker.key != context_.link_table.key()) context_.link_table.link(broker, secret_);
  }
  std::vector<ipc::Endpoint> listeners;
  std::vector<std::uint32_t> here;
  for (std::uint32_t rank = 0; rank < locations_->broker_of.size(); ++rank) {
    listeners.push_back(locations_->brokers[locations_->broker_of[rank]].listener);
    if (locations_->broker_of[rank] == locations_->self) here.push_back(rank);
  }
  const std::shared_ptr<Communicator> communicator = communicator_.lock();
  if (!communicator || here.empty()) {
    throw Failure(Code::kPeerFailed, "a broker's ranks left just as the last rank joined");
  }
  communicator->note_roster(listeners, here);
  note_all_arrived(kConnecting, {{here.front(), {.kind = ipc::OperationKind::kBarrier}}});
}

void RemoteCommunicator::note_all_arrived(const OperationKey& key,
                                          std::vector<Participant> participants) {
  Agreement& agreement = agreements_[key];
  if (agreement.failed) return;
  if (severed_) return fail(key, agreement, failure_at(key, severed_));
  const AllArrived arrivals{key, participants.front().operation, participants.front().rank};
  if (const char* obstacle =
          obstacle_between_brokers(arrivals.operation, locations_->broker_of.size())) {
    return veto(key, key.failure(Code::kLimit, obstacle));
  }
  agreement.participants = std::move(participants);
  tell(key, Kind::kAllArrived, ipc::bytes_of(arrivals));
  note_arrivals(locations_->self, arrivals);
}

void RemoteCommunicator::note_arrivals(std::uint32_t broker, const AllArrived& arrivals) {
  const OperationKey& key = arrivals.key;
  Agreement& agreement = agreements_[key];
  if (agreement.failed || !agreement.arrived.insert(broker).second) return;
  if (!agreement.first) agreement.first = arrivals;
  if (const AllArrived first = *agreement.first; !ipc::agree(first.operation, arrivals.operation)) {
    return veto(
        key,
        key.failure(Code::kMismatch,
                    disagreement(static_cast<std::uint32_t>(first.rank), first.operation,
                                 static_cast<std::uint32_t>(arrivals.rank), arrivals.operation)));
  }
  if (agreement.arrived.size() < voters(key)) return;
  agreement.counter =
      context_.order.propose({secret_, key}, task_for(key, std::move(agreement.participants)));
  const Proposal proposal{key, agreement.counter};
  tell(key, Kind::kProposal, ipc::bytes_of(proposal));
  note_proposal(locations_->self, proposal);
}

void RemoteCommunicator::note_proposal(std::uint32_t broker, const Proposal& proposal) {
  Agreement& agreement = agreements_[proposal.key];
  if (agreement.failed || !agreement.proposed.insert(broker).second) return;
  agreement.largest = std::max(agreement.largest, proposal.counter);
  if (agreement.proposed.size() < voters(proposal.key)) return;
  agreement.decided = true;
  context_.order.decide({secret_, proposal.key}, agreement.counter, agreement.largest);
}

RemoteExecutor::Task RemoteCommunicator::task_for(const OperationKey& key,
                                                  std::vector<Participant> participants) const {
  return [key, participants = std::move(participants), context = context_, secret = secret_,
          libraries = key == kConnecting ? libraries_ : "", communicator = communicator_,
          locations = locations_, broker_group = broker_group_, exchange = exchange_] {
    FailureRef failure;
    std::shared_ptr<Fabric> fabric;
    try {
      exchange->check();
      Scratch& scratch = context.executor.scratch();
      if (key == kConnecting) {
        broker_group->connect(*exchange, context.fabrics, libraries);
      } else {
        fabric = broker_group->fabric();
        run_remote_operation(participants, *locations, scratch, *fabric, exchange);
      }
    } catch (...) {
      // The other brokers may be spinning for this one, which only an abort can end.
      const auto cause = std::make_shared<const Failure>(Failure::current());
      failure = failure_at(key, cause);
      exchange->cut(cause);
      context.owner.run_on_loop(secret, [cause](RemoteCommunicator& remote) {
        remote.context_.owner.disband(*remote.broker_group_, cause);
      });
      if (fabric) {
        fabric->abort();
        drain(context.executor.scratch());  // The ranks may free their memory once they are told.
      }
    }
    conclude(communicator, key, failure);
    // A veto that the communicator sent before that still finds the agreement, and comes too late.
    context.owner.run_on_loop(secret,
                              [key](RemoteCommunicator& remote) { remote.agreements_.erase(key); });
  };
}

void RemoteCommunicator::veto(const OperationKey& key, const FailureRef& failure) {
  Agreement& agreement = agreements_[key];
  if (agreement.failed || agreement.counter != 0) return;
  std::vector<std::byte> body;
  ipc::append(body, ipc::bytes_of(key));
  append(body, *failure);
  tell(key, Kind::kVeto, body);
  fail(key, agreement, failure);
}

void RemoteCommunicator::fail(const OperationKey& key, Agreement& agreement,
                              const FailureRef& failure) {
  if (agreement.failed || agreement.decided) return;
  if (agreement.counter != 0) context_.order.withdraw({secret_, key}, agreement.counter);
  agreement = {.failed = true};
  conclude(communicator_, key, failure);
}

void RemoteCommunicator::depart(std::uint32_t rank, Departure departure,
                                const PostedCounts& posted) {
  std::vector<std::byte> body;
  ipc::append(body, ipc::bytes_of(Departed{rank, departure, posted.collectives,
                                           static_cast<std::uint32_t>(posted.sends.size()),
                                           static_cast<std::uint32_t>(posted.receives.size())}));
  for (const auto* counts : {&posted.sends, &posted.receives}) {
    for (const auto& [peer, count] : *counts)
      ipc::append(body, ipc::bytes_of(PeerCount{peer, count}));
  }
  tell({}, Kind::kDeparted, body);
}

void RemoteCommunicator::note_departed(std::uint32_t broker, Bytes body) {
  const auto departed = ipc::take<Departed>(body);
  if (departed.rank >= locations_->broker_of.size() ||
      locations_->broker_of[departed.rank] != broker) {
    throw Failure(Code::kProtocol, "it spoke for another broker's rank");
  }
  PostedCounts posted{departed.collectives};
  for (std::uint64_t i = 0; i < std::uint64_t{departed.send_peers} + departed.receive_peers; ++i) {
    const auto [peer, count] = ipc::take<PeerCount>(body);
    (i < departed.send_peers ? posted.sends : posted.receives)[static_cast<std::uint32_t>(peer)] =
        count;
  }
  if (const auto communicator = communicator_.lock())
    communicator->note_remote_departure(departed.rank, departed.departure, std::move(posted));
}

void RemoteCommunicator::hear(const BrokerKey& from, const Message& message) {
  Bytes body = message.body;
  if (rendezvous_client_) return early_.push_back({from, message.kind, {body.begin(), body.end()}});
  const std::optional<std::uint32_t> broker = index_of(from);
  if (!broker || severed_) return;
  switch (message.kind) {
    case Kind::kAllArrived: {
      const auto arrivals = ipc::take<AllArrived>(body);
      checked(arrivals.key, *broker);
      std::ignore = ipc::describe(arrivals.operation);  // Throws if it makes no sense.
      return note_arrivals(*broker, arrivals);
    }
    case Kind::kProposal: {
      const auto proposal = ipc::take<Proposal>(body);
      checked(proposal.key, *broker);
      if (proposal.counter > kMaxCounter)
        throw Failure(Code::kProtocol, "its counter is too large");
      return note_proposal(*broker, proposal);
    }
    case Kind::kVeto: {
      const auto key = ipc::take<OperationKey>(body);
      return fail(key, agreements_[checked(key, *broker)], take_failure(body));
    }
    case Kind::kDeparted:
      return note_departed(*broker, body);
    case Kind::kSevered:
      return context_.owner.disband(*broker_group_, take_failure(body));
    case Kind::kData:
      return exchange_->deliver(*broker, body);
    default:
      throw Failure(Code::kProtocol, "it spoke out of turn");
  }
}

FailureRef RemoteCommunicator::loss_of(const BrokerKey& broker, const std::string& cause) const {
  const std::optional<std::uint32_t> index = index_of(broker);
  if (!index) return nullptr;
  std::vector<bool> lost(locations_->broker_of.size());
  for (std::size_t rank = 0; rank < lost.size(); ++rank)
    lost[rank] = locations_->broker_of[rank] == *index;
  return std::make_shared<Failure>(Code::kPeerFailed, "the broker of ", ipc::name_ranks(lost),
                                   " at ", locations_->brokers[*index].listener.name(),
                                   " was lost: ", cause);
}

void RemoteCommunicator::sever(const FailureRef& cause) {
  if (severed_) return;
  severed_ = cause;
  tell({}, Kind::kSevered, body_of(*cause));
  exchange_->cut(cause);
  for (auto& [key, agreement] : agreements_) fail(key, agreement, failure_at(key, cause));
  if (const auto communicator = communicator_.lock()) communicator->note_broker_lost(cause);
}

std::optional<std::uint32_t> RemoteCommunicator::index_of(const BrokerKey& broker) const {
  if (!locations_ || broker == context_.link_table.key()) return std::nullopt;
  const std::vector<BrokerContact>& brokers = locations_->brokers;
  const auto found = std::ranges::lower_bound(brokers, broker, {}, &BrokerContact::key);
  if (found == brokers.end() || found->key != broker) return std::nullopt;
  return static_cast<std::uint32_t>(found - brokers.begin());
}

std::size_t RemoteCommunicator::voters(const OperationKey& key) const {
  return key.is_collective() ? locations_->brokers.size() : 2;
}

const OperationKey& RemoteCommunicator::checked(const OperationKey& key,
                                                std::uint32_t broker) const {
  const std::vector<std::uint32_t>& broker_of = locations_->broker_of;
  const bool valid = key.is_collective()
                         ? key.destination == OperationKey::kAll
                         : std::max(key.source, key.destination) < broker_of.size() &&
                               std::minmax(broker_of[key.source], broker_of[key.destination]) ==
                                   std::minmax(broker, locations_->self);
  if (!valid) throw Failure(Code::kProtocol, "it named an operation of other brokers");
  return key;
}

void RemoteCommunicator::tell(const OperationKey& key, Kind kind, Bytes body) {
  if (key.is_collective()) {
    for (std::uint32_t broker = 0; broker < locations_->brokers.size(); ++broker)
      send(broker, kind, body);
  } else {
    for (const std::uint32_t rank : {key.source, key.destination})
      send(locations_->broker_of[rank], kind, body);
  }
}

void RemoteCommunicator::send(std::uint32_t broker, Kind kind, Bytes body) {
  if (broker != locations_->self)
    context_.link_table.send(locations_->brokers[broker].key, {secret_, kind, body});
}

}  // namespace ctxbroker::broker::remote
