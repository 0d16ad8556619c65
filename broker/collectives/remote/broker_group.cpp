#include "broker/collectives/remote/broker_group.hpp"

namespace ctxbroker::broker::remote {

void BrokerGroup::connect(ByteExchange& exchange, const FabricFactory& factory,
                          const std::string& libraries) {
  struct Vote {
    ipc::Token current, next;
  };
  const Vote own{generation_, ipc::random_token()};
  exchange.send_to_all(ipc::bytes_of(own));
  bool reusable = generation_ != ipc::Token{};
  ipc::Token next{};
  for (std::uint32_t broker = 0; broker < exchange.size(); ++broker) {
    const Vote vote = broker == exchange.self() ? own : exchange.receive<Vote>(broker);
    reusable &= vote.current == own.current;
    if (broker == 0) next = vote.next;
  }
  if (reusable) return;

  // Whichever fabric this holds at the end is destroyed after the lock is released.
  std::shared_ptr<Fabric> other = factory(exchange, libraries);
  generation_ = next;
  const std::lock_guard lock(mutex_);
  if (!disbanded_) fabric_.swap(other);
}

std::shared_ptr<Fabric> BrokerGroup::fabric() {
  const std::lock_guard lock(mutex_);
  if (!fabric_) throw Failure(Code::kPeerFailed, "one of its brokers was lost");
  return fabric_;
}

std::shared_ptr<Fabric> BrokerGroup::disband() {
  const std::lock_guard lock(mutex_);
  disbanded_ = true;
  return std::move(fabric_);
}

}  // namespace ctxbroker::broker::remote
