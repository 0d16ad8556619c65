#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "broker/communicator.hpp"
#include "broker/links/courier.hpp"
#include "broker/links/enrollment.hpp"
#include "broker/links/team.hpp"
#include "broker/links/total_order.hpp"

namespace ctxbroker::broker::links {

/// One communicator's dealings with its other brokers. For the loop's thread.
///
/// A meeting takes two rounds. Each broker says that it is *ready* when its ranks have arrived.
/// Having heard that from all, it *proposes* a place in the total order. Until then it may veto
/// instead. So a meeting runs on every broker or on none, and never waits there for a client.
class Bridge : private Enrollment::Observer {
 public:
  using Order = TotalOrder<std::pair<ipc::Token, MeetingKey>, Courier::Job>;
  using Action = std::function<void(Bridge&)>;

  /// What the bridges of a broker share.
  class Host {
   public:
    virtual ~Host() = default;
    /// Runs `action` on the loop's thread, unless the bridge is gone, and then destroys the bridge
    /// if it is finished. Any thread may call this.
    virtual void post(const ipc::Token& secret, Action action) = 0;
    [[nodiscard]] virtual std::shared_ptr<Team> team_of(const std::vector<Member>& brokers) = 0;
    /// Severs all the team's bridges, and aborts its fabric.
    virtual void disband(const Team& team, const FailureRef& cause) = 0;
  };

  struct Context {
    Host& host;
    Loop& loop;
    Switchboard& switchboard;
    Order& order;
    Courier& courier;
    const FabricFactory& fabrics;
  };

  Bridge(const Context& context, const ipc::CommJoin& join, std::string libraries,
         std::weak_ptr<Communicator> communicator);

  // As in Peers.

  void enroll(std::uint32_t rank);
  void give_up(const FailureRef& failure);
  void offer(const MeetingKey& key, std::vector<Meeting::Part> parts);
  void veto(const MeetingKey& key, const FailureRef& failure);
  void part(std::uint32_t rank, Parting parting, const Tally& tally);
  void close();

  /// Throws kProtocol.
  void hear(const BrokerKey& from, const Message& message);
  /// Why the communicator cannot go on without this broker, or null if it is not one of its own.
  [[nodiscard]] FailureRef loss_of(const BrokerKey& broker, const std::string& cause) const;
  /// Fails all that needs another broker, here and there. For Host::disband().
  void sever(const FailureRef& cause);

  [[nodiscard]] const Team* team() const { return team_.get(); }
  [[nodiscard]] bool finished() const;

 private:
  struct Ballot {
    std::optional<Ready> first;
    std::vector<Meeting::Part> parts;
    std::set<std::uint32_t> ready, proposed;  // Brokers, this one included.
    std::uint64_t counter = 0;                // This broker's, once it has proposed.
    std::uint64_t largest = 0;
    bool decided = false;
    bool failed = false;
  };

  struct EarlyMessage {
    BrokerKey from;
    Kind kind;
    std::vector<std::byte> body;
  };

  void on_progress(const std::vector<bool>& enrolled) override;
  void on_roster(Placement placement, ListenerRef port) override;
  void on_refusal(const FailureRef& failure) override;
  void start_connecting();

  void note_ready(std::uint32_t broker, const Ready& ready);
  void note_proposal(std::uint32_t broker, const Proposal& proposal);
  void note_parted(std::uint32_t broker, Bytes body);
  void fail(const MeetingKey& key, Ballot& ballot, const FailureRef& failure);
  [[nodiscard]] Courier::Job job_for(const MeetingKey& key, std::vector<Meeting::Part> parts) const;

  [[nodiscard]] std::optional<std::uint32_t> index_of(const BrokerKey& broker) const;
  [[nodiscard]] std::size_t voters(const MeetingKey& key) const;
  /// Returns `key`. Throws kProtocol unless it names a meeting of this broker with that one.
  const MeetingKey& checked(const MeetingKey& key, std::uint32_t broker) const;
  /// To the meeting's other brokers.
  void tell(const MeetingKey& key, Kind kind, Bytes body);
  void send(std::uint32_t broker, Kind kind, Bytes body);

  Context context_;
  ipc::Token secret_;
  std::string libraries_;
  std::weak_ptr<Communicator> communicator_;
  std::unique_ptr<Enrollment> enrollment_;  // Until the rendezvous has answered.
  std::vector<EarlyMessage> early_;         // From brokers that got the roster first.

  // Set by a roster with several brokers.
  std::shared_ptr<const Placement> placement_;
  ListenerRef port_;
  std::shared_ptr<Team> team_;
  std::shared_ptr<Wire> wire_;

  std::map<MeetingKey, Ballot> ballots_;  // Those that failed stay, for messages still on the way.
  FailureRef severed_;
  bool closed_ = false;
};

}  // namespace ctxbroker::broker::links
