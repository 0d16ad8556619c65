#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <optional>

#include "broker/memory/account.hpp"

namespace ctxbroker::broker {

/// Finds the memory that is about to come back: what sessions have freed while their work still
/// runs, and all that dead clients have. Thread-safe.
///
/// It looks at each client's process itself, since a parent can reap a process, and allocate,
/// before the worker's main thread has heard of the death.
class ReclaimableMemory {
 public:
  struct Totals {
    std::uint64_t bytes = 0;
    std::uint64_t bytes_under_limit = 0;  ///< The part that counts against the given limit.
    bool just_died = false;  ///< Whether a dead client that has memory was first seen moments ago.
  };

  /// Follows a session until the lease ends. Both descriptors must stay open until then; `process`
  /// is a pidfd, or -1.
  [[nodiscard]] Lease follow(std::shared_ptr<const Account> account, int socket, int process);

  /// Over all sessions but the one of `own`. `limit` may be null.
  [[nodiscard]] Totals of_others(const Account& own, const Account* limit);

 private:
  struct Followed {
    std::shared_ptr<const Account> account;
    int socket, process;
    std::optional<ipc::Clock::time_point> seen_dead;
  };

  std::mutex mutex_;
  std::list<Followed> sessions_;
};

}  // namespace ctxbroker::broker
