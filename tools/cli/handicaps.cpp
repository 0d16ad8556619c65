#include "tools/cli/handicaps.hpp"

#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <optional>

namespace ctxbroker::cli {
namespace {

using std::to_string;

struct Limit {
  decltype(RLIMIT_CPU) resource;
  const char* what;
  const char* unit;
  /// The least that needs no mention. With 0, that is this process's own hard limit.
  rlim_t enough;
};

constexpr std::array kLimits{Limit{RLIMIT_CPU, "CPU time", " s", RLIM_INFINITY},
                             Limit{RLIMIT_FSIZE, "file size", " bytes", RLIM_INFINITY},
                             Limit{RLIMIT_DATA, "data", " bytes", RLIM_INFINITY},
                             Limit{RLIMIT_AS, "addresses", " bytes", RLIM_INFINITY},
                             Limit{RLIMIT_STACK, "stack", " bytes", 8 << 20},
                             Limit{RLIMIT_NOFILE, "open files", "", 0},
                             Limit{RLIMIT_NPROC, "processes", "", 0},
                             Limit{RLIMIT_MEMLOCK, "locked memory", " bytes", 0}};

std::optional<int> nice_level(pid_t pid) {
  errno = 0;
  const int level = getpriority(PRIO_PROCESS, static_cast<id_t>(pid));
  return errno == 0 ? std::optional(level) : std::nullopt;
}

int oom_adjustment(pid_t pid) {
  int adjustment = 0;
  std::ifstream("/proc/" + to_string(pid) + "/oom_score_adj") >> adjustment;
  return adjustment;
}

bool has_idle_io_class(pid_t pid) {
  constexpr int kOneProcess = 1;
  constexpr int kClassShift = 13;
  constexpr long kIdleClass = 3;
  return syscall(SYS_ioprio_get, kOneProcess, pid) >> kClassShift == kIdleClass;
}

}  // namespace

std::vector<std::string> handicaps_of(pid_t pid) {
  std::vector<std::string> found;
  if (const int level = nice_level(pid).value_or(0);
      level > std::max(0, nice_level(getpid()).value_or(0))) {
    found.push_back("nice level " + to_string(level));
  }
  if ((sched_getscheduler(pid) & ~SCHED_RESET_ON_FORK) == SCHED_IDLE) {
    found.emplace_back("the idle scheduling class");
  }
  if (has_idle_io_class(pid)) found.emplace_back("the idle I/O class");
  if (const int adjustment = oom_adjustment(pid);
      adjustment > std::max(0, oom_adjustment(getpid()))) {
    found.push_back("oom_score_adj " + to_string(adjustment));
  }
  for (const Limit& limit : kLimits) {
    rlimit its{};
    rlimit own{};
    if (prlimit(pid, limit.resource, nullptr, &its) != 0) continue;
    getrlimit(limit.resource, &own);
    if (its.rlim_max < (limit.enough != 0 ? limit.enough : own.rlim_max)) {
      found.push_back("a hard limit of " + to_string(its.rlim_max) + limit.unit + " on " +
                      limit.what);
    }
  }
  return found;
}

}  // namespace ctxbroker::cli
