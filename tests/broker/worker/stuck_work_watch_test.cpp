#include "broker/worker/stuck_work_watch.hpp"

#include <gtest/gtest.h>

#include "tests/broker/manual_time.hpp"
#include "tests/broker/paused_driver.hpp"

namespace ctxbroker::broker {
namespace {

using namespace std::chrono_literals;

TEST(StuckWorkWatch, EachUnseenKernelGetsTheTimeoutUpToTenOfThem) {
  for (const auto& [kernels, limit] : {std::pair(1, 1min), {4, 4min}, {5000, 10min}}) {
    test::PausedDriver driver;
    test::ManualTime time;
    WorkerState worker(driver, {}, time);
    ClientInfo client(
        worker, 1, 1, {},
        std::make_shared<ControlWriter>(ipc::create_shared_memory("test", sizeof(ipc::Control))));
    client.note_streams(true, false);
    client.activity.kernels_before_progress = kernels;
    bool stuck = false;
    const StuckWorkWatch watch(time, client, 1min, [&](const std::string&) { stuck = true; });
    time.advance(limit - 1s);
    EXPECT_FALSE(stuck) << kernels;
    time.advance(10s);
    EXPECT_TRUE(stuck) << kernels;
  }
}

}  // namespace
}  // namespace ctxbroker::broker
