#include "broker/session/client_terms.hpp"

#include <algorithm>

namespace ctxbroker::broker {
namespace {

std::shared_ptr<Account> open_account(WorkerState& worker, const ipc::JobTerms& job) {
  std::vector<std::shared_ptr<Account>> parents;
  for (const ipc::MemoryLimit& limit : job.limits) {
    if (limit.key.empty()) continue;
    const std::uint64_t bytes = limit.on(worker.driver.device().memory_bytes);
    auto account = worker.memory_limits.find_or_add(
        {limit.key.get(), bytes}, [&] { return std::make_shared<Account>(bytes); });
    if (std::ranges::count(parents, account) == 0) parents.push_back(std::move(account));
  }
  parents.push_back(worker.account);
  return std::make_shared<Account>(std::move(parents));
}

}  // namespace

ClientTerms::ClientTerms(WorkerState& worker, const ipc::JobTerms& job)
    : priority_(job.priority),
      greatest_priority_(worker.driver.device().greatest_priority),
      memory_bytes_(job.memory_on(worker.driver.device().memory_bytes)),
      account_(open_account(worker, job)) {
  if (job.priority > ipc::Priority::kHigh) {
    throw Failure(Code::kProtocol, "it asks for a priority that does not exist");
  }
}

// Of the six levels that GPUs have, low jobs get one, normal ones three, and high ones two.
int ClientTerms::stream_priority(int wanted) const {
  const int high = greatest_priority_ - greatest_priority_ / 4;
  const int best_normal = std::min(high + 1, 0);
  wanted = std::clamp(wanted, greatest_priority_, 0);
  switch (priority_) {
    case ipc::Priority::kLow:
      return 0;
    case ipc::Priority::kHigh:
      return std::max(high + wanted, greatest_priority_);
    default:
      return std::max(wanted - 1, best_normal);
  }
}

}  // namespace ctxbroker::broker
