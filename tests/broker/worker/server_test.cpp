#include "broker/worker/server.hpp"

#include <gmock/gmock.h>
#include <malloc.h>

#include <future>

#include "tests/broker/manual_time.hpp"
#include "tests/broker/paused_driver.hpp"
#include "tests/broker/ring_client.hpp"

namespace ctxbroker::broker {
namespace {

using namespace std::chrono_literals;
using test::eventually;
using Kind = SupervisorMessage::Kind;

/// A server on a thread of its own, with this object as its supervisor, and one client that has
/// two kernels running.
class Worker {
 public:
  explicit Worker(double orphan_seconds)
      : server_(loop_, time_, std::move(link_sockets_.first), driver,
                {.orphan_seconds = orphan_seconds, .replay = "never"}, {}) {
    admit_client();
  }

  /// In place of the last one.
  void admit_client() {
    auto [ours, theirs] = ipc::Socket::pair();
    ours.send(ipc::bytes_of(ipc::Hello{.names = {.name = {{"guest"}}}}));
    send({.kind = Kind::kAdmit, .number = ++sessions_, .fd = ipc::Fd(dup(theirs.fd()))});
    std::optional<ipc::Message> welcome;
    EXPECT_TRUE(
        eventually([&, &socket = ours] { return (welcome = socket.receive()).has_value(); }));
    client_socket_ = std::move(ours);
    control_.emplace(welcome.value().fd, sizeof(ipc::Control));
    test::RingClient client(*static_cast<ipc::Control*>(control_->data()));
    for (std::uint64_t position : {2, 4}) {
      client.launch();
      client.record();
      client.send(ipc::Watch{position, 0});
    }
    client.send(ipc::Flush{});
  }

  ~Worker() {
    driver.finished = ~0U;
    send({.kind = Kind::kStop});
    thread_.join();
  }

  void send(SupervisorMessage message) {
    on_loop([&] { link_.send(std::move(message)); });
  }
  void advance(ipc::Clock::duration by) {
    on_loop([&] { time_.advance(by); });
  }

  /// Returns once the server has noticed.
  void kill_client() {
    client_socket_->hang_up();
    ASSERT_TRUE(eventually([&] { return report().clients.at(0).attached == 0; }));
  }

  void end_session() {
    driver.finished = driver.issued.load();
    client_socket_->hang_up();
    while (!report().clients.empty()) std::this_thread::yield();
  }

  /// Returns once the session has seen it.
  void finish_first_kernel() {
    driver.finished = 1;
    const auto& stream = static_cast<ipc::Control*>(control_->data())->streams[0];
    ASSERT_TRUE(eventually([&] { return stream.completed == 2; }));
    std::ignore = report();
  }

  /// Returns after every message that either side had sent.
  ipc::FullReport report() {
    std::future<ipc::FullReport> answer;
    on_loop([&] { answer = (report_ = {}).get_future(); });
    send({.kind = Kind::kAskForReport});
    return answer.get();
  }

  /// Why the server has asked for a new worker, or nothing.
  std::string failure() {
    std::this_thread::sleep_for(20ms);  // It drains on another thread first.
    std::ignore = report();
    std::string found;
    on_loop([&] { found = failure_; });
    return found;
  }
  /// Waits until it has.
  std::string await_failure() {
    EXPECT_TRUE(eventually([&] { return !failure().empty(); }));
    return failure();
  }

  test::PausedDriver driver;

 private:
  void on_loop(const std::function<void()>& action) {
    const auto task = std::make_shared<std::packaged_task<void()>>(action);
    const std::future<void> done = task->get_future();
    loop_.post([task] { (*task)(); });
    done.wait();
  }

  void hear(const SupervisorMessage& message) {
    if (message.kind == Kind::kFailed) failure_ = message.text;
    if (message.kind == Kind::kReport)
      report_.set_value(ipc::read_full_report({.report_bytes = message.value}, message.fd));
  }

  std::uint64_t sessions_ = 0;
  test::ManualTime time_;
  Loop loop_;
  std::pair<ipc::Socket, ipc::Socket> link_sockets_ = ipc::Socket::pair();
  std::string failure_;
  std::promise<ipc::FullReport> report_;
  SupervisorLink link_{loop_, std::move(link_sockets_.second),
                       [this](const SupervisorMessage& message) { hear(message); }, [] {}};
  Server server_;
  std::thread thread_{[this] { server_.run(); }};
  std::optional<ipc::Socket> client_socket_;
  std::optional<ipc::Segment> control_;
};

TEST(Servers, KeepNoBytesOfASessionThatHasEnded) {
  if (test::kSanitized) GTEST_SKIP() << "the sanitizer's heap has no count";
  Worker worker(0);
  const auto bytes_after = [&](int sessions) {
    for (int i = 0; i < sessions; ++i) {
      worker.end_session();
      worker.admit_client();
    }
    const struct mallinfo2 heap = mallinfo2();
    return static_cast<double>(heap.uordblks + heap.hblkhd);
  };
  const double before = bytes_after(30);
  EXPECT_LT((bytes_after(100) - before) / 100, 100);
}

// The server looks eight times in each timeout, so it may be late by an eighth.

TEST(ServerTimeouts, ADeadClientsStuckWorkEndsTheWorker) {
  Worker worker(60);
  worker.advance(1h);
  worker.kill_client();
  worker.advance(59s);
  EXPECT_EQ(worker.failure(), "");
  worker.advance(9s);
  EXPECT_THAT(worker.await_failure(),
              testing::MatchesRegex("kernel spin of pid [0-9]+ .guest. still ran 60 s .*"));
}

TEST(ServerTimeouts, ProgressGivesADeadClientsWorkTheWholeTimeAgain) {
  Worker worker(60);
  worker.kill_client();
  worker.advance(50s);
  worker.finish_first_kernel();
  worker.advance(59s);
  EXPECT_EQ(worker.failure(), "");
  worker.advance(17s);
  EXPECT_NE(worker.await_failure(), "");
}

TEST(ServerTimeouts, AnOrphanTimeoutOfZeroMeansNever) {
  Worker worker(0);
  worker.kill_client();
  worker.advance(1000h);
  EXPECT_EQ(worker.failure(), "");
}

TEST(ServerTimeoutsDeathTest, AStopWaitsFiveSecondsForRunningWork) {
  const auto stop_for = [](ipc::Clock::duration time) {
    Worker worker(60);
    worker.send({.kind = Kind::kStop});
    std::ignore = worker.report();
    worker.advance(time);
    _exit(7);
  };
  EXPECT_EXIT(stop_for(4999ms), testing::ExitedWithCode(7), "");
  EXPECT_EXIT(stop_for(5s), testing::ExitedWithCode(0), "exiting with work still running");
}

}  // namespace
}  // namespace ctxbroker::broker
