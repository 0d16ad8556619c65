// Ranks on several brokers get the results that ranks on one would.
#include <nlohmann/json.hpp>
#include <random>

#include "tests/broker/collectives/random_world.hpp"
#include "tests/broker/collectives/spread.hpp"
#include "tests/tools/tool_support.hpp"

namespace ctxbroker::test {
namespace {

class RandomWorlds : public Sandbox {};
class TwoBrokers : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(TwoBrokers);

TEST_F(RandomWorlds, MatchTheReference) {
  stay_on_loopback();
  for (unsigned seed = 0; seed < 32 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    WorldShape shape{std::vector<int>(1 + seed % 16)};
    const unsigned brokers = 1 + random() % 4;
    for (int& broker : shape.broker_of) broker = static_cast<int>(random() % brokers);
    run_random_world(shape, seed, {Backend::kHost});
  }
}

TEST_F(RandomWorlds, ThatShareBrokersDoNotHoldEachOtherUp) {
  stay_on_loopback();
  const std::vector<std::vector<int>> worlds = {{0, 1}, {1, 2}, {2, 0}, {2, 1, 0, 1}};
  concurrently(worlds.size(), [&](int i) {
    run_random_world({worlds[i], 200}, i, {Backend::kHost});
  });
}

TEST_P(TwoBrokers, RunEveryCollective) {
  stay_on_loopback();
  run_random_world({.broker_of = {0, 1, 1, 0, 1}, .steps = 90, .every_kind_in_turn = true}, 1,
                   options());
  // The reduce and the reduce-scatter cross in more than one window.
  run_random_world(
      {.broker_of = {0, 1, 0}, .steps = 3, .counts = {(4 << 20) + 5}, .every_kind_in_turn = true},
      2, options());
}

TEST_P(TwoBrokers, TrainFiveRanksAsOne) {
  use_own_sockets();
  stay_on_loopback();
  const std::string text = write_file(folder() / "text", kProse);
  const auto train = [&](const std::string& ranks, const std::string& brokers) {
    const Outcome outcome = run(tool("ctxbroker-train", {text, "--json", "--steps", "20", "--ranks",
                                                         ranks, "--brokers", brokers}));
    EXPECT_EQ(outcome.err, "");
    return nlohmann::json::parse(outcome.out);
  };
  const nlohmann::json spread = train("5", "2");
  EXPECT_THAT(brokers(), testing::UnorderedElementsAreArray(
                             spread.at("broker_pids").get<std::vector<pid_t>>()));
  EXPECT_EQ(brokers().size(), 2U);
  EXPECT_THAT(spread.at("losses").get<std::vector<float>>(),
              testing::Pointwise(testing::FloatNear(1e-3),
                                 train("1", "1").at("losses").get<std::vector<float>>()));
  EXPECT_TRUE(failed_with(run(tool("ctxbroker-train", {text, "--ranks", "2", "--brokers", "3"})),
                          "fewer brokers"));
}

}  // namespace
}  // namespace ctxbroker::test
