#include "broker/collectives/remote/rendezvous_client.hpp"

#include <algorithm>

namespace ctxbroker::broker::remote {
namespace {

using namespace std::chrono_literals;

/// Ranks that all come to one broker within this time open no port.
constexpr std::chrono::milliseconds kFirstDelay = 20ms;
constexpr std::chrono::milliseconds kLongestDelay = 250ms;

}  // namespace

RendezvousClient::RendezvousClient(Loop& loop, LinkTable& link_table, const ipc::CommJoin& join,
                                   Observer& observer)
    : loop_(loop),
      link_table_(link_table),
      join_(join),
      observer_(observer),
      delay_(kFirstDelay),
      timer_(loop.after(delay_, [this] { call(); })) {}

void RendezvousClient::call() {
  if (!rendezvous_port_) rendezvous_port_ = link_table_.listen(join_.rendezvous);
  try {
    connection_ = link_table_.dial(join_.rendezvous);
  } catch (const Failure&) {
    return retry();
  }
  // The interface that reaches the rendezvous is the best guess for one that the others reach.
  ipc::Endpoint own = connection_->local_end();
  own.port = 0;
  link_port_ = link_table_.listen(own);
  if (!link_port_) return retry();
  connection_->on([this](const Message& message) { hear(message); },
                  [this](const std::string& cause) {
                    if (!answered_) return retry();
                    observer_.on_refusal(std::make_shared<Failure>(
                        Code::kPeerFailed, "the broker that holds the rendezvous at ",
                        join_.rendezvous.name(), " was lost before all ranks had joined: ", cause));
                  });
  for (const std::uint32_t rank : ranks_) send(rank);
}

void RendezvousClient::retry() {
  connection_.reset();
  if (const FailureRef failure = given_up_) return observer_.on_refusal(failure);
  delay_ = std::min(delay_ * 3 / 2, kLongestDelay);
  timer_ = loop_.after(delay_, [this] { call(); });
}

void RendezvousClient::add(std::uint32_t rank) {
  ranks_.push_back(rank);
  if (connection_) send(rank);
}

void RendezvousClient::send(std::uint32_t rank) {
  const Enroll request{{link_table_.key(), link_port_->endpoint}, rank, join_.size};
  connection_->send({join_.token, Kind::kEnroll, ipc::bytes_of(request)});
}

void RendezvousClient::give_up(const FailureRef& failure) {
  if (given_up_) return;
  given_up_ = failure;
  if (!connection_) return observer_.on_refusal(failure);
  connection_->send({join_.token, Kind::kRefusal, body_of(*failure)});
}

void RendezvousClient::hear(const Message& message) {
  if (message.secret != join_.token) throw Failure(Code::kProtocol, "it is another job's");
  answered_ = true;
  if (message.kind == Kind::kRefusal) return observer_.on_refusal(take_failure(message.body));
  if (message.kind == Kind::kRoster)
    return observer_.on_roster(parse_roster(message.body), link_port_);
  if (message.kind != Kind::kEnrolled || message.body.size() != join_.size) {
    throw Failure(Code::kProtocol, "it spoke out of turn");
  }
  std::vector<bool> enrolled(join_.size);
  for (std::uint32_t rank = 0; rank < join_.size; ++rank)
    enrolled[rank] = message.body[rank] != std::byte{0};
  observer_.on_progress(enrolled);
}

RankLocations RendezvousClient::parse_roster(Bytes body) const {
  RankLocations locations;
  const std::uint32_t count = ipc::take<Roster>(body).brokers;
  locations.self = count;
  bool valid = true;
  for (std::uint32_t index = 0; index < count; ++index) {
    const auto contact = ipc::take<BrokerContact>(body);
    valid &= locations.brokers.empty() || locations.brokers.back().key < contact.key;
    if (contact.key == link_table_.key()) locations.self = index;
    locations.brokers.push_back(contact);
  }
  for (std::uint32_t rank = 0; rank < join_.size; ++rank) {
    valid &= locations.broker_of.emplace_back(ipc::take<std::uint32_t>(body)) < count;
  }
  if (!valid || locations.self == count)
    throw Failure(Code::kProtocol, "its roster makes no sense");
  return locations;
}

}  // namespace ctxbroker::broker::remote
