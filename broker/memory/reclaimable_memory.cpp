#include "broker/memory/reclaimable_memory.hpp"

#include <poll.h>

namespace ctxbroker::broker {

Lease ReclaimableMemory::follow(std::shared_ptr<const Account> account, int socket, int process) {
  const std::lock_guard lock(mutex_);
  sessions_.push_front({std::move(account), socket, process});
  return make_lease([this, entry = sessions_.begin()] {
    const std::lock_guard again(mutex_);
    sessions_.erase(entry);
  });
}

ReclaimableMemory::Totals ReclaimableMemory::of_others(const Account& own, const Account* limit) {
  constexpr std::chrono::seconds kMoments(2);
  const std::lock_guard lock(mutex_);
  std::vector<pollfd> signs;
  for (const Followed& session : sessions_) {
    signs.push_back({session.socket, POLLRDHUP});
    signs.push_back({session.process, POLLIN});
  }
  poll(signs.data(), signs.size(), 0);

  const ipc::Clock::time_point now = ipc::Clock::now();
  Totals totals;
  auto sign = signs.begin();
  for (Followed& session : sessions_) {
    if (!session.seen_dead && (sign[0].revents | sign[1].revents) != 0) session.seen_dead = now;
    sign += 2;
    const Account& account = *session.account;
    if (&account == &own) continue;
    const std::uint64_t bytes = session.seen_dead ? account.bytes() : account.retiring_bytes();
    totals.bytes += bytes;
    if (account.counts_against(limit)) totals.bytes_under_limit += bytes;
    totals.just_died |= bytes > 0 && session.seen_dead && now - *session.seen_dead < kMoments;
  }
  return totals;
}

}  // namespace ctxbroker::broker
