// `ctxbroker kill`, `restart` and `stop`.
#include <csignal>

#include "tests/tools/cli/operator.hpp"

namespace ctxbroker::test {
namespace {

using Steering = Operator;
using std::to_string;

TEST_F(Steering, KillEndsTheNamedClientsOnly) {
  Process asked = client();
  Process forced = start([] {
    const Session first;
    const Session second({.broker = "other"});
    stay();
  });
  const Process bystander = client();
  EXPECT_THAT(output({"kill", to_string(asked.pid())}), HasSubstr("SIGTERM"));
  EXPECT_EQ(asked.wait().status, 128 + SIGTERM);
  EXPECT_EQ(report({"kill", "--force", to_string(forced.pid())})["processes"],
            json::array({{{"pid", forced.pid()}, {"killed", true}, {"error", nullptr}}}));
  EXPECT_EQ(forced.wait().status, 128 + SIGKILL);
  EXPECT_TRUE(eventually([&] { return report({"ps"})["clients"].size() == 1; }));
  EXPECT_TRUE(alive(bystander.pid()));
}

TEST_F(Steering, KillFindsAJobOnEveryBroker) {
  Process first = client({"CTXBROKER_JOB=a"});
  Process second = client({"CTXBROKER_JOB=a", "CTXBROKER_NAME=other"});
  const Process of_another = client({"CTXBROKER_JOB=ab"});
  const Process of_none = client();
  EXPECT_TRUE(failed_with(run(ctxbroker({"kill", "--job", ""})), "give a PID"));
  EXPECT_EQ(report({"kill", "--job", "a"})["processes"].size(), 2U);
  EXPECT_EQ(first.wait().status, 128 + SIGTERM);
  EXPECT_EQ(second.wait().status, 128 + SIGTERM);
  EXPECT_TRUE(alive(of_another.pid()) && alive(of_none.pid()));
  EXPECT_EQ(report({"kill", "--job", "b"}, 1)["processes"], json::array());
}

TEST_F(Steering, KillSparesAProcessThatIsNoClientAndGoesOn) {
  const Process stranger = start(stay);
  Process attached = client();
  EXPECT_TRUE(
      failed_with(run(ctxbroker({"kill", to_string(stranger.pid()), to_string(attached.pid())})),
                  "attached to no broker"));
  EXPECT_EQ(attached.wait().status, 128 + SIGTERM);
  EXPECT_TRUE(alive(stranger.pid()));
}

TEST_F(Steering, RefusesBadInput) {
  EXPECT_TRUE(failed_with(run(ctxbroker({"kill"})), "give a PID or --job"));
  for (const char* pid : {"0", "python", "4294967297"}) {
    EXPECT_TRUE(failed_with(run(ctxbroker({"kill", pid})), "PID takes a whole number"));
  }
  EXPECT_TRUE(failed_with(run(ctxbroker({"kill", "12", "--job", "a"})), "excludes"));
  for (const char* command : {"restart", "stop"}) {
    EXPECT_TRUE(failed_with(run(ctxbroker({command, "--all", "--broker", "a"})), "excludes"));
    EXPECT_TRUE(failed_with(run(ctxbroker({command, "--broker", ""})), "--broker takes"));
  }
}

TEST_F(Steering, RestartReplacesTheWorkerAndKeepsTheSessions) {
  const Session session;
  const Buffer buffer(session, 4);
  session.stream().fill(buffer, 7);
  const BrokerStatus before = status_of(session);
  ASSERT_EQ(output({"restart"}),
            "Restarted broker default on host-0: 1 session restored, 0 lost.\n");
  EXPECT_EQ(session.stream().download<int>(buffer).at(0), 7);
  json after = report({"status"})["brokers"][0];
  EXPECT_EQ(after["pid"], before.pid);
  EXPECT_NE(after["worker_pid"], before.worker_pid);
  EXPECT_EQ(after["restarts"], 1);
  EXPECT_EQ(after["sessions_restored"], 1);
  EXPECT_EQ(after["last_fault"], nullptr);
}

TEST_F(Steering, RestartKeepsTheLastFault) {
  std::ignore = Session();
  kill(list_brokers().at(0).worker_pid, SIGKILL);
  BrokerStatus faulted;
  ASSERT_TRUE(eventually([&] {
    faulted = list_brokers().at(0);
    return faulted.restarts == 1 && faulted.state == BrokerState::kReady;
  }));
  restart_broker(faulted);
  EXPECT_EQ(list_brokers().at(0).restarts, 2U);
  EXPECT_EQ(list_brokers().at(0).last_fault, faulted.last_fault);
}

TEST_F(Steering, StopRefusesWhileClientsAreAttachedUnlessForced) {
  const Process attached = client();
  std::ignore = Session({.broker = "idle"});
  EXPECT_TRUE(failed_with(run(ctxbroker({"stop"})), "it has 1 client"));
  json results = report({"stop", "--all"}, 1)["brokers"];
  EXPECT_EQ(results[0]["stopped"], false);
  EXPECT_EQ(results[1]["stopped"], true);
  EXPECT_EQ(report({"ps"})["clients"].size(), 1U);
  EXPECT_EQ(output({"stop", "--force"}), "Stopped broker default on host-0.\n");
  EXPECT_TRUE(brokers().empty());
  EXPECT_TRUE(alive(attached.pid()));
}

TEST_F(Steering, StopTakesTheCurrentNameOnEveryGpu) {
  for (const char* name : {"default", "mine"}) {
    for (const char* gpu : {"0", "1"}) std::ignore = Session({.gpu = gpu, .broker = name});
  }
  EXPECT_EQ(output({"stop"}, 0, {"CTXBROKER_NAME=mine", "CTXBROKER_BACKEND=cuda"}),
            "Stopped broker mine on host-0.\nStopped broker mine on host-1.\n"
            "Left 2 other brokers running.\n");
  EXPECT_THAT(output({"stop", "--all", "--backend", "cuda"}), HasSubstr("No broker matches"));
  EXPECT_EQ(report({"stop", "--gpu", "1"})["brokers"][0]["gpu"], "1");
  EXPECT_EQ(brokers().size(), 1U);
}

TEST_F(Steering, StopNeedsForceForABrokerThatCannotSayWhetherItHasClients) {
  std::ignore = Session();
  kill(brokers().at(0), SIGSTOP);
  EXPECT_TRUE(failed_with(run(ctxbroker({"stop"})), "--force"));
  output({"stop", "--force"});
  EXPECT_TRUE(eventually([&] { return brokers().empty(); }));
}

}  // namespace
}  // namespace ctxbroker::test
