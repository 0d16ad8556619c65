#pragma once

#include <memory>

#include "broker/session/worker_state.hpp"

namespace ctxbroker::broker {

/// The memory limits and the priority under which a client is served. Never changes.
class ClientTerms {
 public:
  /// Throws kProtocol for terms that no correct client asks for.
  ClientTerms(WorkerState& worker, const ipc::JobTerms& job);

  /// The session's account, whose parents are the job's limits and the broker's account.
  [[nodiscard]] const std::shared_ptr<Account>& account() const { return account_; }
  /// The size of the GPU as the client sees it: the tightest limit, if the job has one.
  [[nodiscard]] std::uint64_t memory_bytes() const { return memory_bytes_; }
  [[nodiscard]] ipc::Priority priority() const { return priority_; }
  /// The real priority of a stream for which the client asks `wanted`.
  [[nodiscard]] int stream_priority(int wanted) const;

 private:
  ipc::Priority priority_;
  int greatest_priority_;
  std::uint64_t memory_bytes_;
  std::shared_ptr<Account> account_;
};

}  // namespace ctxbroker::broker
