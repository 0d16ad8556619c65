#include "broker/collectives/remote/rendezvous.hpp"

#include "ipc/commands/operation.hpp"

#include "broker/collectives/membership.hpp"

namespace ctxbroker::broker::remote {

using namespace std::chrono_literals;

void Rendezvous::welcome(const ConnectionRef& connection, const Message& first) {
  // Also if the message is bad, so that a rendezvous without guests goes away.
  if (guests_.empty() && !finished_) timer_ = loop_.after(0ms, [this] { send_progress(); });
  Bytes body = first.body;
  const auto request = ipc::take<Enroll>(body);
  if (finished_) {
    const Failure refusal = failure_.value_or(joined_twice(request.rank));
    return connection->send({secret_, Kind::kRefusal, body_of(refusal)});
  }
  const BrokerKey from = request.broker.key;
  if (!guests_.emplace(from, Guest{connection, request.broker}).second) {
    throw Failure(Code::kProtocol, "it called twice");
  }
  connection->on([=, this](const Message& message) { hear(from, message); },
                 [=, this](const std::string& cause) { lose(from, cause); });
  enroll(from, request);
}

void Rendezvous::hear(const BrokerKey& from, const Message& message) {
  if (finished_) return;
  if (message.kind == Kind::kRefusal) return refuse(*take_failure(message.body));
  if (message.kind != Kind::kEnroll) throw Failure(Code::kProtocol, "it spoke out of turn");
  Bytes body = message.body;
  enroll(from, ipc::take<Enroll>(body));
}

void Rendezvous::enroll(const BrokerKey& from, const Enroll& request) {
  if (request.size > ipc::kMaxWorldSize || request.rank >= request.size) {
    throw Failure(Code::kProtocol, "it named an impossible rank");
  }
  if (ranks_.empty()) ranks_.resize(request.size);
  if (request.size != ranks_.size()) {
    return refuse(
        sizes_differ(request.rank, request.size, static_cast<std::uint32_t>(ranks_.size())));
  }
  if (ranks_[request.rank]) return refuse(joined_twice(request.rank));
  ranks_[request.rank] = from;
  if (++enrolled_ == ranks_.size()) return send_roster();
  // One report covers a burst of arrivals.
  if (!timer_) timer_ = loop_.after(50ms, [this] { send_progress(); });
}

void Rendezvous::lose(const BrokerKey& guest, const std::string& cause) {
  std::vector<bool> lost(ranks_.size());
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) lost[rank] = ranks_[rank] == guest;
  refuse(Failure(Code::kPeerFailed, "the broker of ", ipc::name_ranks(lost),
                 " was lost before all ranks had joined: ", cause));
}

void Rendezvous::send_progress() {
  timer_.reset();
  if (guests_.empty())
    return refuse(Failure(Code::kPeerFailed, "the rendezvous got a bad message"));
  std::vector<std::byte> body(ranks_.size());
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank)
    body[rank] = ranks_[rank] ? std::byte{1} : std::byte{0};
  for (const auto& [key, guest] : guests_) guest.connection->send({secret_, Kind::kEnrolled, body});
}

void Rendezvous::send_roster() {
  std::vector<std::byte> body;
  ipc::append(body, ipc::bytes_of(Roster{static_cast<std::uint32_t>(guests_.size())}));
  std::map<std::optional<BrokerKey>, std::uint32_t> indices;
  for (const auto& [key, guest] : guests_) {
    indices.emplace(key, indices.size());
    ipc::append(body, ipc::bytes_of(guest.contact));
  }
  for (const std::optional<BrokerKey>& key : ranks_)
    ipc::append(body, ipc::bytes_of(indices.at(key)));
  finish(Kind::kRoster, body);
}

void Rendezvous::refuse(const Failure& failure) {
  if (finished_) return;
  failure_ = failure;
  finish(Kind::kRefusal, body_of(failure));
}

void Rendezvous::finish(Kind kind, Bytes body) {
  finished_ = true;
  for (const auto& [key, guest] : guests_) guest.connection->send({secret_, kind, body});
  timer_ = loop_.after(10s, on_over_);
}

}  // namespace ctxbroker::broker::remote
