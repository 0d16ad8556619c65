#include "broker/collectives/membership.hpp"

#include <algorithm>

#include "ipc/commands/operation.hpp"

namespace ctxbroker::broker {

Failure sizes_differ(std::uint32_t rank, std::uint32_t claimed, std::uint32_t earlier) {
  return Failure(Code::kMismatch, "rank ", rank, " gives the communicator's size as ", claimed,
                 ", but an earlier rank gave ", earlier);
}

Failure joined_twice(std::uint32_t rank) {
  return Failure(Code::kMismatch, "rank ", rank,
                 " joined twice; give each rank its own number, and each communicator a new id");
}

void Membership::check() const {
  if (failure_) throw Failure(*failure_);
}

bool Membership::needs_other_brokers(const OperationKey& key) const {
  if (key.is_collective()) return local_.size() < size();
  return !is_local(key.source) || !is_local(key.destination);
}

std::optional<Failure> Membership::objection_to(std::uint32_t rank,
                                                std::uint32_t claimed_size) const {
  if (claimed_size != size()) return sizes_differ(rank, claimed_size, size());
  if (ranks_.at(rank).client || !joining()) return joined_twice(rank);
  if (local_.size() < ipc::kMaxRanks) return std::nullopt;
  return Failure(Code::kLimit, "one broker takes ", ipc::kMaxRanks,
                 " ranks of a communicator; spread them over more brokers");
}

void Membership::join(std::uint32_t rank, std::uint32_t claimed_size,
                      std::shared_ptr<ClientNotifier> client) {
  check();
  if (const std::optional<Failure> objection = objection_to(rank, claimed_size)) {
    if (joining()) fail_joining(*objection);
    throw Failure(*objection);
  }
  ranks_[rank].client = std::move(client);
  ranks_[rank].enrolled = true;
  local_.insert(std::ranges::lower_bound(local_, rank), rank);
  if (local_.size() == size()) {
    phase_ = Phase::kComplete;
    remote_peers_.reset();
    notify_clients();
  } else if (remote_peers_) {
    remote_peers_->enroll(rank);
  }
}

void Membership::notify_clients() const {
  for (const std::uint32_t rank : local_) notify_client(rank);
}

void Membership::fail_joining(const Failure& failure) {
  if (failure_) return;
  failure_ = std::make_shared<Failure>(failure);
  if (remote_peers_) remote_peers_->give_up(failure_);
  notify_clients();
}

void Membership::note_early_departure(std::uint32_t rank, std::string_view how) {
  const std::string missing = missing_ranks();
  fail_joining(Failure(Code::kPeerFailed, "rank ", rank, ' ', how, " while waiting for ",
                       missing.empty() ? "the others" : missing, " to join"));
}

std::string Membership::missing_ranks() const {
  std::vector<bool> missing(size());
  for (std::uint32_t rank = 0; rank < size(); ++rank) missing[rank] = !ranks_[rank].enrolled;
  return ipc::name_ranks(missing);
}

std::string Membership::describe_wait() const {
  if (failure_) return "";
  const std::string missing = missing_ranks();
  return missing.empty() ? "the other brokers to connect" : missing + " to join";
}

ipc::Endpoint Membership::locate(std::uint32_t rank) const {
  if (rank >= size()) throw Failure(Code::kInvalidValue, "there is no rank ", rank);
  return ranks_[rank].broker;
}

void Membership::note_enrolled(const std::vector<bool>& enrolled) {
  for (std::uint32_t rank = 0; rank < size(); ++rank) ranks_[rank].enrolled |= enrolled[rank];
}

void Membership::note_roster(const std::vector<ipc::Endpoint>& brokers,
                             const std::vector<std::uint32_t>& local) {
  check();
  for (const std::uint32_t rank : local_) {
    if (!std::ranges::binary_search(local, rank)) throw joined_twice(rank);
  }
  if (local != local_)
    throw Failure(Code::kProtocol, "the rendezvous gave this broker other ranks");
  for (std::uint32_t rank = 0; rank < size(); ++rank) ranks_[rank].broker = brokers[rank];
  phase_ = Phase::kConnecting;
}

void Membership::conclude_joining(const FailureRef& failure) {
  if (complete() || failure_) return;
  failure_ = failure;
  if (!failure) phase_ = Phase::kComplete;
  notify_clients();
}

}  // namespace ctxbroker::broker
