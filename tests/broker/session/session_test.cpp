#include "broker/session/session.hpp"

#include "tests/broker/manual_time.hpp"
#include "tests/broker/paused_driver.hpp"
#include "tests/broker/ring_client.hpp"

namespace ctxbroker::broker {
namespace {

using namespace std::chrono_literals;
using test::eventually;

class SessionTimeouts : public testing::Test {
 protected:
  ~SessionTimeouts() override {
    driver.finished = ~0U;
    session.close();
  }

  /// Moves the time, and returns once the session's thread has had several turns at the new time.
  void advance(ipc::Clock::duration by) {
    time.advance(by);
    const unsigned enough = time.readings() + 10;
    ASSERT_TRUE(eventually([&] {
      info.control_writer->wake();
      return time.readings() >= enough;
    }));
  }

  test::ManualTime time;
  test::PausedDriver driver;
  WorkerState worker{driver, {}, time};
  std::pair<ipc::Socket, ipc::Socket> sockets = ipc::Socket::pair();
  ClientInfo info{
      worker,
      1,
      1,
      {},
      std::make_shared<ControlWriter>(ipc::create_shared_memory("test", sizeof(ipc::Control)))};
  Session session{worker, sockets.first, info, {.on_end = [](const FailureRef&) {}}};
  test::RingClient client{(session.start(), info.control_writer->control())};
};

TEST_F(SessionTimeouts, ALaunchIsHeldForReplayForOneMillisecond) {
  worker.replay = ReplayMode::kAlways;
  client.launch();
  advance(0ms);
  advance(999us);
  EXPECT_EQ(driver.issued, 0U);
  advance(1us);
  EXPECT_EQ(driver.issued, 1U);
}

TEST_F(SessionTimeouts, WorkThatNobodyWaitsForIsLookedAtAfterAHundredMilliseconds) {
  worker.replay = ReplayMode::kNever;
  client.launch();
  advance(0ms);
  driver.finished = 1;
  advance(99ms);
  EXPECT_EQ(client.completed(), 0U);
  advance(1ms);
  EXPECT_EQ(client.completed(), 1U);
}

}  // namespace
}  // namespace ctxbroker::broker
