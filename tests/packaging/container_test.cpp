// What docs/containers.md promises, in containers made of namespaces.
#include <sys/stat.h>

#include <csignal>
#include <ctxbroker/admin.hpp>

#include "tests/tools/tool_support.hpp"

namespace ctxbroker::test {
namespace {

using testing::HasSubstr;

/// Runs its arguments in a root that has the system, the build at /opt/ctxbroker and the sockets at
/// /run/ctxbroker. /proc, /tmp and /dev/shm are its own. The shell stays, as `--init` would.
constexpr const char* kEnter = R"sh(
  PATH="/opt/ctxbroker/bin:/opt/ctxbroker/test-bin:$PATH:/usr/sbin:/sbin"
  export ASAN_OPTIONS="$ASAN_OPTIONS:verify_asan_link_order=0"  # For the launcher's preload.
  mount -t tmpfs root "$root"
  share() { mkdir -p "$root$2"; mount --rbind "$1" "$root$2"; }
  for part in /bin /dev /etc /lib /lib64 /sys /usr; do [ ! -d $part ] || share $part $part; done
  share "$build" /opt/ctxbroker
  share "$CTXBROKER_DIR" /run/ctxbroker
  mkdir "$root/proc" "$root/tmp"
  mount -t proc proc "$root/proc"
  mount -t tmpfs shm "$root/dev/shm"
  CTXBROKER_DIR=/run/ctxbroker chroot "$root" "$@" || exit
)sh";

class Containers : public Sandbox {
 protected:
  void SetUp() override {
    setenv("CTXBROKER_BACKEND", "host", 1);
    create_directory(folder() / "root");
    mkdir(sockets().c_str(), 0700);
    if (const Outcome outcome = contain({"true"}).wait(); outcome.status != 0) {
      GTEST_SKIP() << "cannot make namespaces: " << outcome.err;
    }
  }

  [[nodiscard]] Process contain(const Words& command) const {
    Words words{"unshare", "--map-root-user", "--pid", "--ipc", "--mount",
                "--net",   "--kill-child",    "sh",    "-ec",   kEnter,
                "init"};
    words.insert(words.end(), command.begin(), command.end());
    return Process(words, {"root=" + (folder() / "root").string(), "build=" + built("").string()});
  }

  static void start_broker_outside() {
    ASSERT_EQ(run(tool("ctxbrokerd", {"--backend", "host", "--detach"})).status, 0);
  }

  /// Returns once the guest has a session, pinned memory and a tensor.
  [[nodiscard]] Process start_worker() const {
    Process worker = contain({"container_guest", "work"});
    EXPECT_TRUE(eventually([&] { return worker.out().ends_with('\n') || !alive(worker.pid()); }));
    return worker;
  }

  static BrokerStatus broker() { return list_brokers().at(0); }
  static bool idle() { return broker().clients.empty() && broker().device_bytes == 0; }
};

TEST_F(Containers, AJobTrainsOnTheBrokerOutside) {
  start_broker_outside();
  const Outcome outcome = contain({"ctxbroker", "run", "--", "ctxbroker-train", "/etc/passwd",
                                   "--ranks", "2", "--steps", "2"})
                              .wait();
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("broker with pid " + std::to_string(broker().pid) + '\n'));
}

TEST_F(Containers, PassATensorThroughPinnedMemory) {
  start_broker_outside();
  const Session session;
  const TensorQueue keeps_the_tensor(session, "containers");
  EXPECT_EQ(contain({"container_guest", "give"}).wait().err, "");
  EXPECT_EQ(contain({"container_guest", "take"}).wait().out, "500500\n");
}

TEST_F(Containers, ABrokerOutsideTellsEqualPidsApartAndKillsOne) {
  start_broker_outside();
  Process first = start_worker();
  Process second = start_worker();
  ASSERT_EQ(first.out(), second.out());
  const BrokerStatus both = broker();
  ASSERT_EQ(both.clients.size(), 2U);
  EXPECT_NE(both.clients[0].pid, both.clients[1].pid);

  kill_client(both, both.clients[0]);
  EXPECT_EQ(first.wait().status, 128 + SIGTERM);
  EXPECT_TRUE(alive(both.clients[1].pid));
}

TEST_F(Containers, AKilledContainerLeavesNothingBehind) {
  start_broker_outside();
  const Process worker = start_worker();
  ASSERT_FALSE(idle());
  worker.signal(SIGKILL);
  EXPECT_TRUE(eventually(idle));
}

TEST_F(Containers, ABrokerInAnotherContainerEndsASessionButCannotSignal) {
  // Its lock file holds a pid of its own namespace, which the Sandbox must not take for one of
  // ours.
  use_sockets(folder() / "contained");
  mkdir(sockets().c_str(), 0700);
  const Process daemon = contain({"ctxbrokerd", "--backend", "host"});
  ASSERT_TRUE(eventually([] { return !list_brokers().empty(); }));

  Process worker = start_worker();
  const BrokerStatus before = broker();
  ASSERT_EQ(before.clients.size(), 1U);
  EXPECT_EQ(std::to_string(before.clients[0].pid) + '\n', worker.out());
  kill_client(before, before.clients[0]);
  EXPECT_TRUE(failed_with(worker.wait(), "ended by `ctxbroker kill`"));
  EXPECT_TRUE(eventually(idle));

  start_worker().signal(SIGKILL);
  EXPECT_TRUE(eventually(idle));
}

}  // namespace
}  // namespace ctxbroker::test
