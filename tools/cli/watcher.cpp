#include "tools/cli/watcher.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <set>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <tuple>

#include "tools/cli/child.hpp"
#include "tools/cli/private_brokers.hpp"
#include "tools/cli/process_facts.hpp"
#include "tools/common/procfs.hpp"
#include "util/printable.hpp"

namespace ctxbroker::cli {
namespace {

using namespace std::chrono_literals;
using std::chrono::milliseconds;

// Most programs that use a GPU start to in their first seconds.
constexpr milliseconds kFirstPause = 50ms;
constexpr milliseconds kLongestPause = 3s;

/// Waits up to `pause` for the command to exit. `pidfd` is negative on a kernel that has none.
bool exits_within(milliseconds pause, pid_t command, int pidfd) {
  if (pidfd >= 0) {
    pollfd exit{.fd = pidfd, .events = POLLIN};
    return poll(&exit, 1, static_cast<int>(pause.count())) > 0;
  }
  for (; pause > 0ms && tools::running(command); pause -= kFirstPause) {
    std::this_thread::sleep_for(kFirstPause);
  }
  return !tools::running(command);
}

std::string cause_and_cure(const std::vector<std::string>& environment,
                           const std::filesystem::path& drop_ins) {
  const std::string search = value_of(environment, "LD_LIBRARY_PATH").value_or("") + ':';
  if (!search.starts_with(drop_ins.string() + ':')) {
    return "its LD_LIBRARY_PATH does not start with ctxbroker's folder; "
           "put `ctxbroker run --` directly before that program";
  }
  return "it reached NVIDIA's libcuda by an RPATH, a preload or a full path; "
         "have it load libcuda.so.1 by that name alone";
}

void report(pid_t pid, const Job& job, const std::filesystem::path& drop_ins) {
  const auto environment = environment_of(pid);
  const std::optional<Identity> identity = identity_of(pid);
  if (!environment || !identity || identity->name == "ctxbrokerd") return;
  // A job within this one has its own watcher.
  if (value_of(*environment, kJobVariable).value_or(job.id()) != job.id()) return;
  std::fprintf(stderr, "ctxbroker: process %d (%s) has a CUDA context of its own, because %s\n",
               pid, util::printable(identity->name).c_str(),
               cause_and_cure(*environment, drop_ins).c_str());
}

void watch(Job job, int pidfd, const std::filesystem::path& drop_ins,
           std::string_view context_file) {
  std::set<pid_t> found;
  for (milliseconds pause = kFirstPause; !exits_within(pause, job.command(), pidfd);
       pause = std::min(pause * 11 / 10, kLongestPause)) {
    std::set<pid_t> found_now;
    for (const pid_t pid : job.members()) {
      if (!found.contains(pid)) {
        if (!maps_file(pid, context_file)) continue;
        report(pid, job, drop_ins);
      }
      found_now.insert(pid);
    }
    found = std::move(found_now);
  }
}

/// Lets go of the command's terminal, working directory, pipes and locks.
void detach() {
  setsid();
  std::ignore = chdir("/");
  std::vector<int> files;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    files.push_back(std::stoi(entry.path().filename()));
  }
  for (const int fd : files) {
    if (fd != STDERR_FILENO) close(fd);
  }
}

}  // namespace

void start_watcher(const Job& job, const std::filesystem::path& drop_ins,
                   std::string_view context_file, const std::string& private_broker) {
  const bool can_report = fcntl(STDERR_FILENO, F_GETFD) >= 0;
  if (!can_report && private_broker.empty()) return;
  // The child only prepares and forks, so that the command has no child that it did not make.
  const std::optional<std::string> failure = try_in_child([&] {
    detach();
    prctl(PR_SET_NAME, "ctxbroker-watch");
    const int pidfd = static_cast<int>(syscall(SYS_pidfd_open, job.command(), 0));
    const pid_t watcher = fork();
    if (watcher < 0) throw std::system_error(errno, std::generic_category(), "cannot fork");
    if (watcher != 0) return;
    if (can_report) watch(job, pidfd, drop_ins, context_file);
    while (!exits_within(kLongestPause, job.command(), pidfd)) continue;
    close(STDERR_FILENO);  // Whoever reads it need not wait for the rest.
    if (!private_broker.empty()) stop_private_brokers(private_broker);
  });
  if (failure) throw std::runtime_error(*failure);
}

}  // namespace ctxbroker::cli
