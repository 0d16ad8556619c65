#include <gtest/gtest.h>

#include <random>
#include <thread>

#include "broker/context/drain_coordinator.hpp"
#include "tests/support/process.hpp"

namespace ctxbroker::broker {
namespace {

using namespace std::chrono_literals;

const Time kStart = Time() + 1h;
const Candidate kQuick{100us, 1ms, Time::max()}, kMedium{20ms, {}, kStart}, kSlow{1s, {}, kStart};

TEST(DrainPolicy, OnlyWorkThatWouldOutlastWhatRunsIsHeld) {
  DrainPolicy policy{DrainPhase::kSlowHeld, 1s, 1s, kStart};
  EXPECT_TRUE(policy.admits(kQuick, kStart));
  EXPECT_TRUE(policy.admits(kMedium, kStart));
  EXPECT_FALSE(policy.admits(kSlow, kStart));
  policy.longest = 20ms;
  EXPECT_TRUE(policy.admits(kQuick, kStart));
  EXPECT_FALSE(policy.admits(kMedium, kStart));
  policy.phase = DrainPhase::kAllHeld;
  EXPECT_FALSE(policy.admits(kQuick, kStart));
  EXPECT_FALSE(policy.admits(kSlow, kStart + 1h));
}

TEST(DrainPolicy, AHoldExpires) {
  const DrainPolicy policy{DrainPhase::kSlowHeld, 1s, 1s, kStart};
  EXPECT_FALSE(policy.admits(kSlow, kStart + 999ms));
  EXPECT_TRUE(policy.admits(kSlow, kStart + 1s));
}

TEST(DrainPolicy, SlowWorkWaitsForFurtherLoadsButNotForEver) {
  DrainPolicy policy{.patience = 1s, .last_load = kStart + 500ms};
  EXPECT_TRUE(policy.admits(kQuick, kStart + 500ms));
  EXPECT_FALSE(policy.admits(kSlow, kStart + 1499ms));
  EXPECT_TRUE(policy.admits(kSlow, kStart + 1500ms));
  policy.last_load = kStart + 3900ms;
  EXPECT_FALSE(policy.admits(kSlow, kStart + 3999ms));
  EXPECT_TRUE(policy.admits(kSlow, kStart + 4s));
}

TEST(DrainCoordinator, NoCallMeetsRunningWorkOrAnotherCall) {
  DrainCoordinator coordinator;
  std::atomic<int> running = 0;
  std::atomic<int> calling = 0;
  std::vector<std::jthread> sources;
  for (unsigned seed = 0; seed < 3; ++seed) {
    sources.emplace_back([&, seed](const std::stop_token& stop) {
      WorkSource source(coordinator, nullptr, nullptr);
      for (std::mt19937 random(seed); !stop.stop_requested(); std::this_thread::sleep_for(50us)) {
        source.set_running(true);
        if (source.admits(kQuick)) {
          ++running;
          EXPECT_EQ(calling, 0);
          std::this_thread::sleep_for(1us * (random() % 500));
          --running;
        }
        source.set_running(false);
      }
    });
  }
  const auto call = [&] {
    EXPECT_EQ(++calling, 1);
    std::this_thread::sleep_for(100us);
    EXPECT_EQ(running, 0);
    --calling;
  };
  std::vector<std::jthread> callers;
  for (const auto purpose :
       {DrainTerms::Purpose::kLoad, DrainTerms::Purpose::kLoad, DrainTerms::Purpose::kCleanUp}) {
    callers.emplace_back([&, purpose] {
      for (int i = 0; i < 50; ++i) EXPECT_TRUE(coordinator.run_when_drained({purpose}, call));
    });
  }
}

TEST(DrainCoordinator, AWaitEndsWithItsTermsOrItsNeedAndLeavesNothingHeld) {
  DrainCoordinator coordinator;
  WorkSource endless(coordinator, nullptr, nullptr);
  endless.set_running(true);
  const auto never = [] { FAIL(); };
  EXPECT_FALSE(coordinator.run_when_drained({.deadline = ipc::Clock::now() + 20ms}, never));
  int asked = 0;
  EXPECT_TRUE(coordinator.run_when_drained({}, never, [&] { return ++asked < 5; }));
  {
    const std::jthread waiter([&](const std::stop_token& stop) {
      EXPECT_FALSE(coordinator.run_when_drained({.stop = stop}, never));
    });
    EXPECT_TRUE(test::eventually([&] { return endless.phase() == DrainPhase::kSlowHeld; }));
  }
  EXPECT_EQ(endless.phase(), DrainPhase::kOpen);

  endless.set_running(false);
  EXPECT_THROW(coordinator.run_when_drained({}, [] { throw std::range_error(""); }),
               std::range_error);
  EXPECT_EQ(endless.phase(), DrainPhase::kOpen);
}

}  // namespace
}  // namespace ctxbroker::broker
