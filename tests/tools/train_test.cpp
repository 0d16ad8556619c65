#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "tests/tools/tool_support.hpp"

namespace ctxbroker::test {
namespace {

using nlohmann::json;
using testing::Each;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;

std::vector<float> losses(const json& report) { return report.at("losses"); }

class Train : public EveryDriver {
 protected:
  /// Trains on `text_`, checks what must hold for every run, and returns the report.
  json train(std::size_t ranks, std::size_t steps, int batch, int seed = 0) {
    using std::to_string;
    const Outcome outcome =
        run(tool("ctxbroker-train",
                 {text_, "--json", "--ranks", to_string(ranks), "--steps", to_string(steps),
                  "--batch", to_string(batch), "--seed", to_string(seed)}));
    EXPECT_EQ(outcome.status, 0);
    EXPECT_EQ(outcome.err, "");
    json report = json::parse(outcome.out);
    EXPECT_EQ(report.at("backend").get<std::string>(), name_of(GetParam()));
    EXPECT_EQ(report.at("ranks"), ranks);
    EXPECT_EQ(losses(report).size(), steps);

    const std::set<pid_t> pids = report.at("pids");
    EXPECT_EQ(pids.size(), ranks);
    for (const pid_t pid : pids) EXPECT_FALSE(alive(pid));
    const std::vector<std::string> checksums = report.at("checksums");
    EXPECT_EQ(checksums, std::vector(ranks, checksums.at(0)));
    EXPECT_EQ(report.at("driver_loaded").get<std::vector<bool>>(), std::vector(ranks, false));
    return report;
  }

  void use_text(const std::string& name, std::string_view bytes) {
    text_ = write_file(folder() / name, bytes);
  }
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string text_ = write_file(folder() / "text", kProse);
};
CTXBROKER_ON_EVERY_DRIVER(Train);

TEST_P(Train, LearnsInAHundredSteps) {
  const std::vector<float> loss = losses(train(2, 100, 64));
  EXPECT_NEAR(loss.front(), std::log(256.0), 0.05);
  EXPECT_LT(loss.back(), 0.7 * loss.front());
  // How often each letter occurs explains no loss this low: the model uses its context.
  EXPECT_LT(loss.back(), 2);
}

TEST_P(Train, EightRanksFollowOne) {
  EXPECT_THAT(losses(train(8, 20, 64)), Pointwise(FloatNear(1e-3), losses(train(1, 20, 64))));
}

TEST_P(Train, UnevenSharesGiveTheGlobalMean) {
  EXPECT_THAT(losses(train(5, 20, 7)), Pointwise(FloatNear(1e-4), losses(train(1, 20, 7))));
}

TEST_P(Train, ASeedRepeatsBitForBit) {
  const json first = train(3, 5, 8, 7);
  const json again = train(3, 5, 8, 7);
  for (const char* field : {"losses", "checksums", "sample"}) {
    EXPECT_EQ(first.at(field), again.at(field));
  }
  EXPECT_NE(first.at("checksums"), train(3, 5, 8, 8).at("checksums"));
}

TEST_P(Train, TakesTheShortestText) {
  use_text("short", kProse.substr(0, 16));
  train(2, 2, 2);
}

TEST_P(Train, ShowsProgressSampleAndMemory) {
  const Outcome outcome = run(tool("ctxbroker-train", {text(), "--ranks", "2", "--steps", "3"}));
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  for (const char* part :
       {"step 1/3", "step 3/3", "Sample:", "No worker holds a CUDA context", "GPU memory in use"}) {
    EXPECT_THAT(outcome.out, HasSubstr(part));
  }
}

TEST_P(Train, AnyBytesStayHarmlessInTheOutput) {
  std::string bytes;
  for (int byte = 0; byte < 256; ++byte) bytes += static_cast<char>(byte);
  use_text("\x1b[2J\xff\n", bytes);
  train(2, 2, 4);

  const Outcome outcome = run(tool("ctxbroker-train", {text(), "--ranks", "1", "--steps", "2"}));
  EXPECT_THAT(outcome.out, HasSubstr(R"(\x1b[2J\xff\x0a)"));
  EXPECT_THAT(outcome.out, Each(testing::Truly([](unsigned char byte) {
                return byte == '\n' || (byte >= ' ' && byte != 0x7f);
              })));
  EXPECT_NO_THROW((void)json(outcome.out).dump()) << "not UTF-8";
}

TEST_P(Train, RunsTheMostRanksWithTheUsualLimitOnFiles) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "256 sanitized processes take too much memory";
#endif
  const Outcome outcome =
      run({"sh", "-c", R"(ulimit -Sn 1024 && exec "$0" "$@")", built("bin/ctxbroker-train"), text(),
           "--ranks", "256", "--batch", "256", "--steps", "2", "--json"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(losses(json::parse(outcome.out)),
              Pointwise(FloatNear(1e-4), losses(train(1, 2, 256))));
}

}  // namespace
}  // namespace ctxbroker::test
