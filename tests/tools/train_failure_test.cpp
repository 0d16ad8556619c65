#include <csignal>
#include <iterator>
#include <optional>
#include <sstream>

#include "ipc/folder.hpp"
#include "ipc/handshake.hpp"
#include "ipc/socket.hpp"
#include "tests/tools/tool_support.hpp"

namespace ctxbroker::test {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

class TrainInput : public Sandbox {
 protected:
  static Outcome train(const Words& arguments, const Words& environment = {}) {
    return run(tool("ctxbroker-train", arguments), environment);
  }
  std::string file(std::string_view bytes = kProse) { return write_file(folder() / "text", bytes); }
};

TEST_F(TrainInput, NamesWhatIsWrongWithTheFile) {
  const auto train_on = [](const std::string& path) {
    return train({path, "--ranks", "2", "--backend", "host"});
  };
  EXPECT_TRUE(failed_with(train_on(folder() / "missing"), "missing' does not exist"));
  EXPECT_TRUE(failed_with(train_on(folder() / "a\n\x1b[2J"), R"(a\x0a\x1b[2J' does not exist)"));
  EXPECT_TRUE(failed_with(train_on(folder()), "is a folder"));
  EXPECT_TRUE(failed_with(train_on(file("")), "is empty"));
  EXPECT_TRUE(failed_with(train_on(file(kProse.substr(0, 15))), "is too short"));
  const std::string sparse = file();
  std::filesystem::resize_file(sparse, (1U << 30) + 1);
  EXPECT_TRUE(failed_with(train_on(sparse), "is longer than 1 GiB"));
  EXPECT_THAT(brokers(), IsEmpty());
}

TEST_F(TrainInput, NamesWhatIsWrongWithAnOption) {
  for (const char* ranks : {"0", "257", "-1", "two"}) {
    EXPECT_TRUE(failed_with(train({file(), "--ranks", ranks}), "--ranks takes a whole number"));
  }
  EXPECT_TRUE(failed_with(train({file(), "--ranks", "8", "--batch", "7"}), "give --batch 8"));
  EXPECT_TRUE(failed_with(train({file(), "--ranks", "1", "--steps", "0"}), "--steps takes"));
  EXPECT_TRUE(failed_with(train({file(), "--ranks", "1", "--seed", "-1"}), "--seed takes"));
  EXPECT_TRUE(failed_with(train({file(), "--ranks", "1", "--backend", "x"}), "cuda or host"));
  EXPECT_TRUE(failed_with(train({file(), "--ranks", "1", "--what\n"}), R"(--what\x0a)"));
  EXPECT_TRUE(failed_with(train({file()}), "--ranks is required"));
  EXPECT_TRUE(failed_with(train({"--ranks", "1"}), "TEXT_FILE is required"));
  EXPECT_THAT(brokers(), IsEmpty());
}

TEST_F(TrainInput, SaysOnceThatThereIsNoGpu) {
  EXPECT_TRUE(failed_with(train({file(), "--ranks", "4"}, {"CUDA_VISIBLE_DEVICES="}), "host"));
}

TEST_F(TrainInput, SaysOnceThatTheBrokerIsOfAnotherVersion) {
  const ipc::Folder run_folder;
  const ipc::BrokerId id(ipc::Backend::kHost, "0", "default");
  const auto listener = ipc::Socket::listen(run_folder.short_path(id.file(".sock")));
  Process trainer(tool("ctxbroker-train", {file(), "--ranks", "4", "--backend", "host"}));

  std::optional<ipc::Socket> client;
  ASSERT_TRUE(eventually([&] { return (client = listener.accept()).has_value(); }));
  ASSERT_TRUE(client->receive(kPatience));
  ipc::Greeting greeting{.protocol = ipc::kProtocolVersion + 1};
  greeting.release.set("99.0.0");
  client->send(ipc::bytes_of(greeting));
  EXPECT_TRUE(failed_with(trainer.wait(), "99.0.0"));
}

TEST_F(TrainInput, AnswersHelpAndVersion) {
  EXPECT_THAT(train({"--help"}).out, HasSubstr("Example:"));
  EXPECT_EQ(train({"--version"}).out, "ctxbroker-train " CTXBROKER_VERSION "\n");
}

/// A training of three ranks that is under way, and would not end by itself.
class TrainStop : public EveryDriver {
 protected:
  void SetUp() override {
    EveryDriver::SetUp();
    if (IsSkipped()) return;
    // In a process group of its own, as under a terminal.
    trainer_.emplace(Words{"setsid", built("bin/ctxbroker-train"),
                           write_file(folder() / "text", kProse), "--ranks", "3", "--batch", "3",
                           "--steps", "10000000"});
    ASSERT_TRUE(eventually([&] {
      return trainer_->out().find("  loss ") != std::string::npos || !alive(trainer_->pid());
    }));
    const std::string out = trainer_->out();
    std::istringstream list(out.substr(out.find(':', out.find("Worker pids")) + 1));
    workers_.assign(std::istream_iterator<pid_t>(list), {});
    ASSERT_EQ(workers_.size(), 3U) << out << trainer_->err();
  }

  Process& trainer() { return *trainer_; }
  [[nodiscard]] pid_t worker(int rank) const { return workers_.at(rank); }

  [[nodiscard]] bool workers_gone() const { return std::ranges::none_of(workers_, alive); }

  /// Also expects that the broker is the one that served the training.
  void expect_memory_returned() {
    const Session session(options());
    EXPECT_THAT(trainer_->out(),
                HasSubstr("broker with pid " + std::to_string(session.info().broker_pid) + "\n"));
    EXPECT_TRUE(eventually([&] {
      const MemoryInfo memory = session.memory();
      return memory.sessions == 1 && memory.broker == 0;
    }));
  }

 private:
  std::optional<Process> trainer_;
  std::vector<pid_t> workers_;
};
CTXBROKER_ON_EVERY_DRIVER(TrainStop);

TEST_P(TrainStop, AKilledWorkerIsNamed) {
  kill(worker(1), SIGKILL);
  EXPECT_TRUE(failed_with(trainer().wait(),
                          "rank 1 (pid " + std::to_string(worker(1)) + ") was killed by signal 9"));
  EXPECT_TRUE(workers_gone());
  expect_memory_returned();
}

TEST_P(TrainStop, AKilledParentTakesItsWorkersAlong) {
  trainer().signal(SIGKILL);
  EXPECT_TRUE(eventually([&] { return workers_gone(); }));
  EXPECT_TRUE(failed_with(trainer().wait(), "the parent process died"));
  expect_memory_returned();
}

TEST_P(TrainStop, CtrlCIsNoWorkersFault) {
  kill(-trainer().pid(), SIGINT);
  const Outcome outcome = trainer().wait();
  EXPECT_TRUE(failed_with(outcome, "interrupted by signal 2"));
  EXPECT_EQ(outcome.status, 128 + SIGINT);
  EXPECT_TRUE(workers_gone());
  expect_memory_returned();
}

TEST_P(TrainStop, ATerminatedParentStopsItsWorkers) {
  trainer().signal(SIGTERM);
  EXPECT_TRUE(failed_with(trainer().wait(), "interrupted by signal 15"));
  EXPECT_TRUE(workers_gone());
  expect_memory_returned();
}

TEST_P(TrainStop, AStoppedBrokerEndsTheTraining) {
  for (const pid_t broker : brokers()) kill(broker, SIGTERM);
  EXPECT_TRUE(failed_with(trainer().wait(), "broker"));
  EXPECT_TRUE(workers_gone());
}

}  // namespace
}  // namespace ctxbroker::test
