#pragma once

#include <memory>
#include <mutex>

#include "broker/links/fabric.hpp"

namespace ctxbroker::broker::links {

/// A set of brokers, and the one fabric that serves all their communicators. Thread-safe.
class Team {
 public:
  /// Every broker calls this together for each new communicator. It makes a fabric unless they all
  /// have the same one.
  void connect(Wire& wire, const FabricFactory& factory, const std::string& libraries);

  /// Throws kPeerFailed if there is none.
  [[nodiscard]] std::shared_ptr<Fabric> fabric();

  /// For good. Returns the fabric, if any, for the caller to abort.
  [[nodiscard]] std::shared_ptr<Fabric> disband();

 private:
  std::mutex mutex_;
  std::shared_ptr<Fabric> fabric_;
  bool disbanded_ = false;
  ipc::Token generation_{};  // Names the fabric. Only connect() uses it.
};

}  // namespace ctxbroker::broker::links
