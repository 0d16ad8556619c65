#pragma once

#include <memory>
#include <mutex>

#include "broker/collectives/remote/fabric/fabric.hpp"

namespace ctxbroker::broker::remote {

/// A set of brokers, and the one fabric that serves all their communicators. Thread-safe.
class BrokerGroup {
 public:
  /// Every broker calls this together for each new communicator. Makes a fabric unless all the
  /// brokers already have the same one.
  void connect(ByteExchange& exchange, const FabricFactory& factory, const std::string& libraries);

  /// Throws kPeerFailed if the group has no fabric.
  [[nodiscard]] std::shared_ptr<Fabric> fabric();

  /// Ends the group for good. Returns the fabric, if any, for the caller to abort.
  [[nodiscard]] std::shared_ptr<Fabric> disband();

 private:
  std::mutex mutex_;
  std::shared_ptr<Fabric> fabric_;
  bool disbanded_ = false;
  ipc::Token generation_{};  // Names the fabric. Only connect() uses it.
};

}  // namespace ctxbroker::broker::remote
