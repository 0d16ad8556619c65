#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "broker/base/client_notifier.hpp"
#include "broker/collectives/remote_peers.hpp"
#include "ipc/base/endpoint.hpp"

namespace ctxbroker::broker {

// Why a rank cannot join, whether its own broker or the rendezvous finds out.

[[nodiscard]] Failure sizes_differ(std::uint32_t rank, std::uint32_t claimed,
                                   std::uint32_t earlier);
[[nodiscard]] Failure joined_twice(std::uint32_t rank);

/// Which ranks have joined a communicator, and on which brokers. A rank is *local* if it has joined
/// on this broker. Guarded by the communicator's mutex.
class Membership {
 public:
  explicit Membership(std::uint32_t size) : ranks_(size) {}

  [[nodiscard]] std::uint32_t size() const { return static_cast<std::uint32_t>(ranks_.size()); }
  /// Whether some rank has yet to join.
  [[nodiscard]] bool joining() const { return phase_ == Phase::kJoining; }
  /// Whether all ranks have joined, and their brokers are connected.
  [[nodiscard]] bool complete() const { return phase_ == Phase::kComplete; }
  /// Throws the reason if the communicator will never be complete.
  void check() const;

  /// In ascending order.
  [[nodiscard]] const std::vector<std::uint32_t>& local_ranks() const { return local_; }
  [[nodiscard]] bool is_local(std::uint32_t rank) const { return ranks_[rank].client != nullptr; }
  [[nodiscard]] bool needs_other_brokers(const OperationKey& key) const;
  /// Null if all ranks are local.
  [[nodiscard]] RemotePeers* remote_peers() const { return remote_peers_.get(); }
  /// `rank` must be local.
  void notify_client(std::uint32_t rank) const { ranks_[rank].client->notify_client(); }

  /// Names the ranks that have not joined on any broker.
  [[nodiscard]] std::string missing_ranks() const;
  /// What the local ranks wait for while the communicator is not complete. Empty after a failure.
  [[nodiscard]] std::string describe_wait() const;
  /// A local rank has gone while joining() is true, which fails the other ranks. `how` is a verb.
  void note_early_departure(std::uint32_t rank, std::string_view how);

  // As in Communicator.

  void attach(std::unique_ptr<RemotePeers> peers) { remote_peers_ = std::move(peers); }
  void join(std::uint32_t rank, std::uint32_t claimed_size, std::shared_ptr<ClientNotifier> client);
  [[nodiscard]] ipc::Endpoint locate(std::uint32_t rank) const;
  void note_enrolled(const std::vector<bool>& enrolled);
  void note_roster(const std::vector<ipc::Endpoint>& brokers,
                   const std::vector<std::uint32_t>& local);
  void conclude_joining(const FailureRef& failure);

 private:
  enum class Phase { kJoining, kConnecting, kComplete };

  struct Rank {
    std::shared_ptr<ClientNotifier> client;  // Null unless the rank is local.
    bool enrolled = false;                   // On any broker.
    ipc::Endpoint broker;
  };

  [[nodiscard]] std::optional<Failure> objection_to(std::uint32_t rank,
                                                    std::uint32_t claimed_size) const;
  void fail_joining(const Failure& failure);
  void notify_clients() const;

  std::vector<Rank> ranks_;
  std::vector<std::uint32_t> local_;
  Phase phase_ = Phase::kJoining;
  FailureRef failure_;
  std::unique_ptr<RemotePeers> remote_peers_;
};

}  // namespace ctxbroker::broker
