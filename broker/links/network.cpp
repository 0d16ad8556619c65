#include "broker/links/network.hpp"

#include <future>
#include <thread>

#include "broker/links/bridge.hpp"
#include "broker/links/rendezvous.hpp"
#include "broker/log.hpp"

namespace ctxbroker::broker::links {
namespace {

/// Carries a communicator's calls to its bridge, on the loop's thread.
class BridgeProxy : public Peers {
 public:
  BridgeProxy(Bridge::Host& host, const ipc::Token& secret) : host_(host), secret_(secret) {}
  BridgeProxy(const BridgeProxy&) = delete;
  ~BridgeProxy() override { host_.post(secret_, &Bridge::close); }

  void enroll(std::uint32_t rank) override {
    host_.post(secret_, [=](Bridge& bridge) { bridge.enroll(rank); });
  }
  void give_up(const FailureRef& failure) override {
    host_.post(secret_, [=](Bridge& bridge) { bridge.give_up(failure); });
  }
  void offer(const MeetingKey& key, const std::vector<Meeting::Part>& parts) override {
    host_.post(secret_, [=](Bridge& bridge) { bridge.offer(key, parts); });
  }
  void veto(const MeetingKey& key, const FailureRef& failure) override {
    host_.post(secret_, [=](Bridge& bridge) { bridge.veto(key, failure); });
  }
  void part(std::uint32_t rank, Parting parting, const Tally& tally) override {
    host_.post(secret_, [=](Bridge& bridge) { bridge.part(rank, parting, tally); });
  }

 private:
  Bridge::Host& host_;
  ipc::Token secret_;
};

}  // namespace

/// The network's thread and all that it owns. That thread makes no driver call, as one that stalled
/// would make this broker seem dead.
class Network::Hub : public Bridge::Host, private Switchboard::Owner {
 public:
  Hub(Driver& driver, const NetworkOptions& options)
      : driver_(driver),
        options_(options),
        switchboard_(loop_, *this, options.patience),
        courier_(driver),
        order_([this](Courier::Job job) { courier_.push(std::move(job)); }),
        thread_([this] { loop_.run(); }) {}
  Hub(const Hub&) = delete;

  ~Hub() override {
    loop_.post([this] {
      const auto cause =
          std::make_shared<Failure>(Code::kPeerFailed, "one of its brokers was stopped");
      while (!teams_.empty()) disband(*teams_.begin()->second, cause);
      loop_.stop();
    });
    thread_.join();
  }

  void add(const ipc::CommJoin& join, std::string libraries,
           std::weak_ptr<Communicator> communicator) {
    loop_.post([this, join, libraries = std::move(libraries),
                communicator = std::move(communicator)] {
      const Bridge::Context context{*this, loop_, switchboard_, order_, courier_, options_.fabrics};
      bridges_.try_emplace(join.token, context, join, libraries, communicator);
    });
  }

  void post(const ipc::Token& secret, Bridge::Action action) override {
    loop_.post([this, secret, action = std::move(action)] {
      const auto found = bridges_.find(secret);
      if (found == bridges_.end()) return;
      try {
        action(found->second);
      } catch (...) {
        const auto failure = std::make_shared<Failure>(Failure::current());
        log(Severity::kError, "a communicator's links failed: ", failure->what());
        if (const Team* const team = found->second.team()) disband(*team, failure);
      }
      if (found->second.finished()) bridges_.erase(found);
    });
  }

  std::shared_ptr<Team> team_of(const std::vector<Member>& brokers) override {
    std::vector<BrokerKey> keys(brokers.size());
    std::ranges::transform(brokers, keys.begin(), &Member::key);
    std::shared_ptr<Team>& team = teams_[keys];
    if (!team) team = std::make_shared<Team>();
    return team;
  }

  void disband(const Team& team, const FailureRef& cause) override {
    const auto found =
        std::ranges::find(teams_, &team, [](const auto& entry) { return entry.second.get(); });
    if (found == teams_.end()) return;
    for (auto& [secret, bridge] : bridges_) {
      if (bridge.team() != &team) continue;
      bridge.sever(cause);
      post(secret, [](Bridge& /*perhaps finished*/) {});
    }
    abort(teams_.extract(found).mapped()->disband());
  }

 private:
  [[nodiscard]] bool knows(const ipc::Token& secret) const override {
    return bridges_.contains(secret) || hosted_.contains(secret);
  }

  void on_guest(const ConnectionRef& guest, const Message& first, ListenerRef port) override {
    const ipc::Token secret = first.secret;
    const auto forget = [this, secret] { hosted_.erase(secret); };
    hosted_.try_emplace(secret, loop_, secret, std::move(port), forget)
        .first->second.welcome(guest, first);
  }

  void on_message(const BrokerKey& from, const Message& message) override {
    const auto found = bridges_.find(message.secret);
    if (found == bridges_.end()) return;
    found->second.hear(from, message);
    if (found->second.finished()) bridges_.erase(found);
  }

  void on_loss(const BrokerKey& broker, const std::string& cause) override {
    // Each communicator names the lost ranks by its own numbers.
    for (auto& [secret, bridge] : bridges_) {
      if (const FailureRef failure = bridge.loss_of(broker, cause)) {
        log(Severity::kWarning, failure->what());
        bridge.sever(failure);
      }
    }
    std::vector<std::shared_ptr<Team>> broken;
    for (const auto& [keys, team] : teams_) {
      if (std::ranges::binary_search(keys, broker)) broken.push_back(team);
    }
    const auto failure = std::make_shared<Failure>(Code::kPeerFailed, "a broker was lost: ", cause);
    for (const std::shared_ptr<Team>& team : broken) disband(*team, failure);
  }

  /// Each on a thread of its own: an abort may wait for work that only another abort can end.
  void abort(std::shared_ptr<Fabric> fabric) {
    std::erase_if(aborts_, [](const std::future<void>& old) {
      return old.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    if (!fabric) return;
    aborts_.push_back(
        std::async(std::launch::async, [&driver = driver_, fabric = std::move(fabric)] {
          driver.bind_thread();
          fabric->abort();
        }));
  }

  Driver& driver_;
  const NetworkOptions& options_;
  Loop loop_;
  Switchboard switchboard_;
  std::vector<std::future<void>> aborts_;
  Courier courier_;
  Bridge::Order order_;
  std::map<std::vector<BrokerKey>, std::shared_ptr<Team>> teams_;
  std::map<ipc::Token, Rendezvous> hosted_;
  std::map<ipc::Token, Bridge> bridges_;
  std::thread thread_;
};

Network::Network(Driver& driver, NetworkOptions options)
    : driver_(driver), options_(std::move(options)) {}
Network::~Network() = default;

std::unique_ptr<Peers> Network::reach(const ipc::CommJoin& join, std::string libraries,
                                      std::weak_ptr<Communicator> communicator) {
  const std::lock_guard lock(mutex_);
  if (!hub_) hub_ = std::make_unique<Hub>(driver_, options_);
  hub_->add(join, std::move(libraries), std::move(communicator));
  return std::make_unique<BridgeProxy>(*hub_, join.token);
}

}  // namespace ctxbroker::broker::links
