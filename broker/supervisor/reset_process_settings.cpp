#include "broker/supervisor/reset_process_settings.hpp"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>

namespace ctxbroker::broker {
namespace {

/// Sets the soft limit as near to `wanted` as the hard limit allows.
void set_soft_limit(int resource, rlim_t wanted) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0) return;
  limit.rlim_cur = std::min(wanted, limit.rlim_max);
  setrlimit(resource, &limit);
}

void reset_limits() {
  // Linux sets none of these by itself. Lifting a hard limit takes CAP_SYS_RESOURCE.
  for (const int resource : {RLIMIT_CPU, RLIMIT_FSIZE, RLIMIT_DATA, RLIMIT_AS}) {
    const rlimit none{RLIM_INFINITY, RLIM_INFINITY};
    setrlimit(resource, &none);
  }
  for (int resource = 0; resource < RLIM_NLIMITS; ++resource) {
    // These two get Linux's defaults. The first is also the size of each thread's stack.
    set_soft_limit(resource, resource == RLIMIT_STACK  ? 8 << 20
                             : resource == RLIMIT_CORE ? 0
                                                       : RLIM_INFINITY);
  }
}

/// RLIMIT_NICE decides how much of this an ordinary user may do, so the limits come first.
void reset_scheduling() {
  if (setpriority(PRIO_PROCESS, 0, 0) != 0) {
    rlimit ceiling{};
    getrlimit(RLIMIT_NICE, &ceiling);
    const int least = 20 - static_cast<int>(std::min<rlim_t>(ceiling.rlim_cur, 20));
    if (least < getpriority(PRIO_PROCESS, 0)) setpriority(PRIO_PROCESS, 0, least);
  }
  const sched_param ordinary{};
  sched_setscheduler(0, SCHED_OTHER, &ordinary);

  constexpr int kOneProcess = 1;
  constexpr int kNoIoClass = 0;
  syscall(SYS_ioprio_set, kOneProcess, 0, kNoIoClass);

  constexpr unsigned long kUsualSlackNanoseconds = 50'000;
  prctl(PR_SET_TIMERSLACK, kUsualSlackNanoseconds, 0UL, 0UL, 0UL);
}

void reset_memory_policy() {
  syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0UL);
  prctl(PR_SET_THP_DISABLE, 0UL, 0UL, 0UL, 0UL);
  std::ofstream("/proc/self/oom_score_adj") << 0;
}

void reset_signals() {
  for (int number = 1; number < NSIG; ++number) {
    // Handlers do not outlive an exec, so any that is here is a sanitizer's or a library's own.
    struct sigaction action {};
    if (sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_IGN) {
      std::signal(number, SIG_DFL);
    }
  }
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
}

}  // namespace

void reset_process_settings() {
  reset_limits();
  reset_scheduling();
  reset_memory_policy();
  reset_signals();
  umask(022);
}

}  // namespace ctxbroker::broker
