// What the commands, the library and the metrics say about faults, given a broker's answers.
#include <algorithm>
#include <csignal>
#include <cstddef>
#include <thread>

#include "broker/supervisor/metrics_format.hpp"
#include "ipc/admin.hpp"
#include "ipc/segment.hpp"
#include "ipc/socket.hpp"
#include "tests/tools/cli/operator.hpp"

namespace ctxbroker::test {
namespace {

using namespace std::chrono_literals;

// Programs that were built against an earlier release hold these by value.
#if defined(__GLIBCXX__) && defined(__LP64__)
static_assert(sizeof(ClientStatus) == 264 && offsetof(ClientStatus, seconds) == 256);
static_assert(sizeof(BrokerStatus) == 360);
static_assert(sizeof(BrokerReport) == 16 && sizeof(RestartResult) == 16);
// These may grow, but only at the end.
static_assert(offsetof(ClientDetails, faults) == 40);
static_assert(offsetof(BrokerDetails, contained_asserts) == 32);
#endif

constexpr const char* kOddReason = "no descriptor for \x1b[2J\n\xff\"語";
constexpr const char* kOddReasonAsText = R"(no descriptor for \x1b[2J\x0a\xff"語)";

ipc::Answer sample_answer() {
  return {.state = ipc::BrokerState::kReady,
          .max_sessions = 100,
          .restarts = 4,
          .sessions_restored = 5,
          .sessions_lost = 1};
}

/// The clients are not in the order of their pids, in which the commands show them.
ipc::FullReport sample_report() {
  ipc::FullReport report{{.stack_bytes = 6 << 20, .heap_bytes = 8 << 20, .contained_asserts = 9},
                         {{.session = 1, .pid = 30, .attached = 1},
                          {.session = 2, .pid = 20, .attached = 1, .recover = 1, .faults = 2},
                          {.session = 3, .pid = 10, .attached = 1}}};
  report.clients[0].not_restorable.set(kOddReason);
  return report;
}

void send_report(const ipc::Socket& socket, ipc::Answer answer) {
  const ipc::FullReport report = sample_report();
  std::vector<std::byte> bytes;
  ipc::append(bytes, ipc::bytes_of(report.worker_report));
  ipc::append(bytes, std::as_bytes(std::span(report.clients)));
  const ipc::Fd memory = ipc::create_shared_memory("report", bytes.size());
  const ipc::Segment segment(memory, bytes.size());
  std::ranges::copy(bytes, static_cast<std::byte*>(segment.data()));
  answer.report_bytes = bytes.size();
  socket.send(ipc::bytes_of(answer), memory);
}

class FaultReports : public Operator {
 protected:
  /// Reports the samples. `restart` completes its answer to a request for a restart.
  [[nodiscard]] static Process scripted_broker(
      const std::string& name,
      const std::function<void(const ipc::Request&, ipc::Answer&)>& restart = {}) {
    const std::string file = "host-0." + name + ".sock";
    const std::filesystem::path folder = socket_folder();
    Process broker = Process::fork([&] {
      ASSERT_EQ(chdir(folder.c_str()), 0);
      const ipc::Socket listener = ipc::Socket::listen("listening");
      std::filesystem::rename("listening", file);
      for (;; std::this_thread::sleep_for(2ms)) {
        const std::optional<ipc::Socket> socket = listener.accept();
        const std::optional<ipc::Message> message = socket ? socket->receive(10s) : std::nullopt;
        if (!message) continue;
        ipc::Bytes bytes = message->bytes;
        const auto request = ipc::take<ipc::Request>(bytes);
        ipc::Answer answer = sample_answer();
        if (request.opening.purpose == ipc::Purpose::kRestart) restart(request, answer);
        send_report(*socket, answer);
      }
    });
    EXPECT_TRUE(eventually([&] { return exists(folder / file); }));
    return broker;
  }

  static void refuse_unless_forced(const ipc::Request& request, ipc::Answer& answer) {
    if (request.force != 0) return;
    answer.code = ipc::Code::kInvalidValue;
    answer.refusal.set(kOddReason);
  }
};

TEST_F(FaultReports, PsAndTopShowEachClientsOwn) {
  const Process broker = scripted_broker("default");
  for (const std::string command : {"ps", "top"}) {
    json clients = report({command})["clients"];
    EXPECT_EQ(clients[0]["recover"], false);
    EXPECT_EQ(clients[0]["faults"], 0);
    EXPECT_EQ(clients[0].at("not_restorable"), nullptr);
    EXPECT_EQ(clients[1]["recover"], true);
    EXPECT_EQ(clients[1]["faults"], 2);
    EXPECT_EQ(clients[2]["not_restorable"], kOddReasonAsText);
    for (const char* width : {"COLUMNS=300", "COLUMNS=60"}) {
      const std::string text = output({command}, 0, {width});
      EXPECT_THAT(text, ContainsRegex("\n *20 [^\n]*(\n +notes: )?--recover; outlived 2 faults"));
      EXPECT_THAT(text, ContainsRegex("\n *30 [^\n]*(\n +notes: )?could not be restored"));
      EXPECT_THAT(text, HasSubstr(kOddReasonAsText));
      EXPECT_EQ(text.find_first_of("\x1b\xff"), std::string::npos);
    }
  }
}

TEST_F(FaultReports, StatusShowsWhatTheContextHoldsAndTheLastRestart) {
  const Process broker = scripted_broker("default");
  json status = report({"status"})["brokers"][0];
  EXPECT_EQ(status["stack_bytes"], 6 << 20);
  EXPECT_EQ(status["heap_bytes"], 8 << 20);
  EXPECT_EQ(status["contained_asserts"], 9);
  EXPECT_EQ(status["sessions_restored"], 5);
  EXPECT_EQ(status["sessions_lost"], 1);
  EXPECT_THAT(output({"status"}),
              AllOf(ContainsRegex("kernel stacks +6 MiB"), ContainsRegex("device heap +8 MiB"),
                    ContainsRegex("asserts survived +9\n"),
                    ContainsRegex("last restart +5 sessions restored, 1 lost\n")));
}

TEST_F(FaultReports, AreNullForABrokerThatCannotGiveThem) {
  const Process future = future_broker();
  const json status = report({"status"}, 1)["brokers"][0];
  for (const char* field :
       {"stack_bytes", "heap_bytes", "contained_asserts", "sessions_restored", "sessions_lost"}) {
    EXPECT_EQ(status.at(field), nullptr) << field;
  }
}

TEST_F(FaultReports, TheLibraryGivesThemWithTheStatus) {
  const Process broker = scripted_broker("default");
  const BrokerReport kept = report_brokers().at(0);
  EXPECT_EQ(kept.status().restarts, 4U);
  EXPECT_EQ(kept.details().contained_asserts, 9U);
  EXPECT_EQ(kept.details(kept.status().clients.at(0)).not_restorable, kOddReasonAsText);
  EXPECT_EQ(kept.details(list_brokers().at(0).clients.at(1)).faults, 2U);
  EXPECT_TRUE(throws(ErrorCode::kNotFound, "no session 7",
                     [&] { std::ignore = kept.details({.session = 7}); }));
}

TEST_F(FaultReports, RestartPassesOnARefusalAndGoesOn) {
  const Process unwilling = scripted_broker("default", refuse_unless_forced);
  const Process willing = scripted_broker("other", [](auto&, auto&) {});
  const std::string reason = std::string("cannot restart broker 'default': ") + kOddReasonAsText;
  EXPECT_TRUE(failed_with(run(ctxbroker({"restart"})), reason));
  json results = report({"restart", "--all"}, 1)["brokers"];
  EXPECT_EQ(results[0]["restarted"], false);
  EXPECT_EQ(results[0]["error"], reason);
  EXPECT_EQ(results[0].at("sessions_lost"), nullptr);
  EXPECT_EQ(results[1]["restarted"], true);
  EXPECT_EQ(results[1]["sessions_restored"], 5);
  EXPECT_EQ(results[1]["sessions_lost"], 1);
  EXPECT_EQ(output({"restart", "--force"}),
            "Restarted broker default on host-0: 5 sessions restored, 1 lost.\n");
  EXPECT_THAT(output({"restart"}, 0, {"CTXBROKER_NAME=other"}), HasSubstr("broker other on"));
}

TEST_F(FaultReports, RestartWaitsLongerThanOtherCommands) {
  const Process slow = scripted_broker("default", [](auto&, auto&) { sleep(3); });
  EXPECT_EQ(restart_broker(list_brokers().at(0)).sessions_restored, 5U);
}

TEST_F(FaultReports, RestartGivesUpOnABrokerThatCannotAnswer) {
  const Process future = future_broker();
  EXPECT_TRUE(failed_with(run(ctxbroker({"restart", "--broker", "future"})), "release 9.9.9"));

  const Process dying = scripted_broker("dying", [](auto&, auto&) { _exit(0); });
  EXPECT_TRUE(failed_with(run(ctxbroker({"restart", "--broker", "dying"})), "it has ended"));

  const Process stopped = scripted_broker("default");
  kill(stopped.pid(), SIGSTOP);
  EXPECT_TRUE(failed_with(run(ctxbroker({"restart", "--force"})), "it does not answer"));
}

TEST(FaultMetrics, FollowTheReport) {
  const ipc::BrokerId id(ipc::Backend::kHost, "0", "a");
  const auto sample = [](const std::string& name, const std::string& labels, int value) {
    return ContainsRegex("\nctxbroker_" + name + "[{][^\n]*" + labels + "[^\n]*[}] " +
                         std::to_string(value) + "\n");
  };
  const auto last_restart = AllOf(sample("last_restart_sessions_restored", "", 5),
                                  sample("last_restart_sessions_lost", "", 1));
  ipc::Answer answer = sample_answer();
  EXPECT_THAT(
      broker::format_metrics(id, answer, sample_report()),
      AllOf(last_restart, sample("stack_bytes", "", 6 << 20), sample("heap_bytes", "", 8 << 20),
            sample("contained_asserts_total", "", 9), sample("client_faults_total", "pid=.20", 2),
            sample("client_restorable", "pid=.20", 1), sample("client_restorable", "pid=.30", 0)));
  answer.state = ipc::BrokerState::kRestarting;
  EXPECT_THAT(broker::format_metrics(id, answer, {}),
              AllOf(last_restart, Not(HasSubstr("stack_bytes"))));
}

}  // namespace
}  // namespace ctxbroker::test
