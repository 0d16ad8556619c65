#include "tools/cli/job.hpp"

#include <unistd.h>

#include <algorithm>

#include "tools/cli/process_facts.hpp"
#include "tools/cli/unique.hpp"

namespace ctxbroker::cli {

// The pid alone is no id: a launcher whose command is a launcher shares it with that one.
Job::Job()
    : command_(getpid()),
      start_(identity_of(command_).value_or(Identity()).start),
      id_(std::to_string(command_) + '-' + random_hex(6)) {}

std::vector<pid_t> Job::members() {
  std::vector<pid_t> pids = all_processes();
  std::ranges::sort(pids);
  // A pid that has gone may come back as another process.
  std::erase_if(verdicts_,
                [&](const auto& known) { return !std::ranges::binary_search(pids, known.first); });
  std::erase_if(pids, [&](pid_t pid) { return !is_member(pid); });
  return pids;
}

bool Job::is_member(pid_t pid) {
  if (pid == command_) return true;
  if (const auto [known, is_new] = verdicts_.try_emplace(pid, false); !is_new) return known->second;

  const std::optional<Identity> identity = identity_of(pid);
  if (!identity || identity->start < start_) return false;
  if (is_member(identity->parent)) return verdicts_[pid] = true;

  const auto environment = environment_of(pid);
  if (!environment) return false;
  if (environment->empty()) {
    verdicts_.erase(pid);  // It may be in an exec, so ask again next time.
    return false;
  }
  return verdicts_[pid] = value_of(*environment, kJobVariable) == id_;
}

}  // namespace ctxbroker::cli
