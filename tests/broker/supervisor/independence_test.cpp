// A broker depends neither on the client that started it nor on the files that it made.
#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <csignal>
#include <fstream>
#include <sstream>

#include "tests/support/sandbox.hpp"

namespace ctxbroker::test {
namespace {

namespace fs = std::filesystem;
using testing::Contains;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

class Independence : public Sandbox {
 protected:
  static Session connect() { return Session({.backend = Backend::kHost}); }

  /// Has a client start the broker after `prepare`, and returns the worker's pid.
  static pid_t worker_started_after(const std::function<void()>& prepare) {
    in_processes(1, [&](int /*index*/) {
      prepare();
      connect();
    });
    return status_of(connect()).worker_pid;
  }

  static std::string fact(pid_t pid, const std::string& file) {
    std::stringstream text;
    text << std::ifstream("/proc/" + std::to_string(pid) + '/' + file).rdbuf();
    return text.str();
  }

  static void expect_works(const Session& session) {
    const Buffer buffer(session, 4);
    session.stream().fill(buffer, 7);
    EXPECT_EQ(session.stream().download<int>(buffer).at(0), 7);
  }

  [[nodiscard]] fs::path file(const std::string& extension) const {
    return sockets() / ("host-0.default" + extension);
  }

  /// Stops the supervisor, so that it cannot make its files again before the test is ready.
  static void freeze(pid_t pid) {
    kill(pid, SIGSTOP);
    EXPECT_TRUE(eventually([&] { return fact(pid, "stat").find(") T ") != std::string::npos; }));
  }
};

TEST_F(Independence, TheEnvironmentLosesWhatTunesOrTracesOneJob) {
  const std::vector<std::string> dropped{
      "CUDA_DEVICE_MAX_CONNECTIONS=1",  "CUDA_LAUNCH_BLOCKING=1",
      "CUDA_MODULE_DATA_LOADING=EAGER", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=10",
      "CUDA_INJECTION64_PATH=/absent",  "NVTX_INJECTION64_PATH=/absent",
      "NSYS_PROFILING_SESSION_ID=1",    "LD_AUDIT=/absent"};
  const std::vector<std::string> kept{"CUDA_CACHE_PATH=/absent", "NCCL_IB_DISABLE=1", "OTHER=1"};
  const pid_t worker = worker_started_after([&] {
    for (const auto& entries : {dropped, kept}) {
      for (const std::string& entry : entries) {
        const std::size_t equals = entry.find('=');
        setenv(entry.substr(0, equals).c_str(), &entry[equals + 1], 1);
      }
    }
    setenv("LD_PRELOAD", "/absent/libToolsInjection64.so /absent/libcuda-injection.so", 1);
  });
  std::vector<std::string> environment;
  std::istringstream text(fact(worker, "environ"));
  for (std::string entry; std::getline(text, entry, '\0');) environment.push_back(entry);
  for (const std::string& entry : dropped) EXPECT_THAT(environment, Not(Contains(entry)));
  EXPECT_THAT(environment, testing::IsSupersetOf(kept));
  EXPECT_THAT(environment, Contains("LD_PRELOAD="));
}

TEST_F(Independence, TheFirstClientsSettingsAreUndone) {
  constexpr int kIdleIoClass = 3 << 13;
  const pid_t worker = worker_started_after([] {
    for (const auto& [resource, most] : {std::pair(RLIMIT_CPU, 1000),
                                         {RLIMIT_FSIZE, 1 << 30},
                                         {RLIMIT_MEMLOCK, 0},
                                         {RLIMIT_STACK, 4 << 20}}) {
      rlimit limit{};
      getrlimit(resource, &limit);
      limit.rlim_cur = most;
      ASSERT_EQ(setrlimit(resource, &limit), 0);
    }
    const sched_param none{};
    ASSERT_EQ(sched_setscheduler(0, SCHED_BATCH, &none), 0);
    ASSERT_EQ(syscall(SYS_ioprio_set, 1, 0, kIdleIoClass), 0);
    std::ofstream("/proc/self/oom_score_adj") << 1000;
    umask(077);
    std::signal(SIGHUP, SIG_IGN);
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
  });
  for (const auto resource : {RLIMIT_CPU, RLIMIT_FSIZE, RLIMIT_MEMLOCK, RLIMIT_STACK}) {
    rlimit limit{};
    ASSERT_EQ(prlimit(worker, resource, nullptr, &limit), 0);
    EXPECT_EQ(limit.rlim_cur, resource == RLIMIT_STACK ? 8 << 20 : limit.rlim_max) << resource;
  }
  EXPECT_EQ(sched_getscheduler(worker), SCHED_OTHER);
  EXPECT_NE(syscall(SYS_ioprio_get, 1, worker), kIdleIoClass);
  // A container may have a floor, which this process then has too.
  if (fact(getpid(), "oom_score_adj") == "0\n") {
    EXPECT_EQ(fact(worker, "oom_score_adj"), "0\n");
  }
  const std::string status = fact(worker, "status");
  EXPECT_THAT(status, HasSubstr("Umask:\t0022"));
  // SIGHUP is the lowest bit.
  EXPECT_THAT(status, ContainsRegex("SigIgn:\t[0-9a-f]*[02468ace]\n"));
  EXPECT_THAT(status, ContainsRegex("SigBlk:\t[0-9a-f]*[02468ace]\n"));
}

TEST_F(Independence, TheNiceLevelAndTheIdleClassAreUndoneWhereLinuxAllowsIt) {
  const auto step_back = [] {
    const sched_param none{};
    ASSERT_EQ(setpriority(PRIO_PROCESS, 0, 19), 0);
    ASSERT_EQ(sched_setscheduler(0, SCHED_IDLE, &none), 0);
  };
  Process probe = Process::fork([] {
    setpriority(PRIO_PROCESS, 0, 1);
    _exit(setpriority(PRIO_PROCESS, 0, 0) == 0 ? 0 : 1);
  });
  if (probe.wait().status != 0) GTEST_SKIP() << "this user may not lower a nice level";
  const pid_t worker = worker_started_after(step_back);
  EXPECT_EQ(getpriority(PRIO_PROCESS, worker), 0);
  EXPECT_EQ(sched_getscheduler(worker), SCHED_OTHER);
}

TEST_F(Independence, ABrokerStartedByHandKeepsItsSettings) {
  ASSERT_EQ(run({"sh", "-c", R"(ulimit -St 1000 && exec "$0" --backend host --detach)",
                 built("bin/ctxbrokerd")})
                .status,
            0);
  EXPECT_THAT(fact(status_of(connect()).worker_pid, "limits"), ContainsRegex("cpu time +1000 "));
}

TEST_F(Independence, TheNextClientFindsABrokerWhoseSocketWasRemoved) {
  const Session first = connect();
  for (int round = 0; round < 2; ++round) {
    fs::remove(file(".sock"));
    EXPECT_EQ(connect().info().broker_pid, first.info().broker_pid);
  }
  expect_works(first);
}

TEST_F(Independence, TheLockAndTheFolderAreMadeAgain) {
  const Session first = connect();
  const pid_t broker = first.info().broker_pid;
  for (const fs::path& removed : {file(".lock"), sockets()}) {
    freeze(broker);
    fs::remove_all(removed);
    kill(broker, SIGCONT);
    EXPECT_TRUE(eventually([&] {
      return exists(file(".sock")) && exists(file(".log")) && list_brokers().size() == 1;
    }));
    EXPECT_TRUE(eventually([&] { return brokers() == std::vector{broker}; }));
    EXPECT_EQ(connect().info().broker_pid, broker);
  }
  expect_works(first);
}

TEST_F(Independence, ASuccessorKeepsItsFiles) {
  const Session first = connect();
  const pid_t old = first.info().broker_pid;
  freeze(old);
  fs::remove(file(".sock"));
  fs::remove(file(".lock"));
  const Session second = connect();
  const pid_t successor = second.info().broker_pid;
  kill(old, SIGCONT);
  ASSERT_NE(successor, old);
  usleep(700'000);  // Gives the old one time to look at the folder.
  expect_works(first);
  EXPECT_EQ(connect().info().broker_pid, successor);

  kill(old, SIGTERM);
  ASSERT_TRUE(eventually([&] { return !alive(old); }));
  EXPECT_EQ(brokers(), std::vector{successor});
  EXPECT_EQ(status_of(second).pid, successor);
}

TEST_F(Independence, ABrokerTakesItsNameBackOnceItsSuccessorHasGone) {
  const Session first = connect();
  const pid_t old = first.info().broker_pid;
  freeze(old);
  fs::remove_all(sockets());
  const pid_t successor = connect().info().broker_pid;
  kill(old, SIGCONT);
  kill(successor, SIGTERM);
  EXPECT_TRUE(eventually([&] { return exists(file(".sock")) && brokers() == std::vector{old}; }));
  EXPECT_EQ(connect().info().broker_pid, old);
}

}  // namespace
}  // namespace ctxbroker::test
