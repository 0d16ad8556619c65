// Runs driver_trace over the drop-in, and holds the result against the trace's own model. On a GPU
// it runs over NVIDIA's driver too, which must agree with both.
#include <map>
#include <set>
#include <sstream>

#include "tests/clientlib/cuda/client.hpp"

namespace ctxbroker::test {
namespace {

constexpr const char* kNative = "libcuda.so.1";
constexpr int kMaxRestarts = 10;

std::string drop_in() { return built("lib/ctxbroker/libcuda.so.1"); }

/// One line of a trace. trace/trace.hpp describes the fields.
struct Step {
  std::string unit, call, words, detail, model, result;

  [[nodiscard]] bool fits_model() const {
    if (result.find(", then ") != std::string::npos) return false;
    return model == "ANY" || (model == "ERROR" ? result != "SUCCESS" : result == model);
  }
};
using Trace = std::vector<Step>;

struct Attempt {
  Trace steps;
  bool finished;
};

Attempt attempt(const std::string& library, const std::vector<std::string>& arguments) {
  std::vector<std::string> command = {built("test-bin/driver_trace"), library};
  command.insert(command.end(), arguments.begin(), arguments.end());
  const Outcome outcome = run(command);
  Trace steps;
  std::istringstream lines(outcome.out);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream fields(line);
    Step& step = steps.emplace_back();
    for (std::string* field :
         {&step.unit, &step.call, &step.words, &step.detail, &step.model, &step.result}) {
      std::getline(fields, *field, '\t');
    }
  }
  if (steps.empty()) throw std::runtime_error(library + " gave no trace: " + outcome.err);
  Step& last = steps.back();
  if (last.result.empty()) last.result = "no answer, then status " + std::to_string(outcome.status);
  EXPECT_EQ(outcome.status, 0) << library << " stopped in " << last.unit << " at " << last.call
                               << "(" << last.words << "): " << last.result << "\n"
                               << outcome.err;
  return {steps, outcome.status == 0};
}

/// After a seed that ends the process, goes on with the next.
Trace random_trace(const std::string& library, int seeds) {
  Trace trace;
  for (int first = 0, restarts = 0; first < seeds && restarts <= kMaxRestarts; ++restarts) {
    const Attempt part = attempt(library, {"random", std::to_string(first), std::to_string(seeds)});
    trace.insert(trace.end(), part.steps.begin(), part.steps.end());
    first = std::stoi(trace.back().unit) + 1;
  }
  return trace;
}

/// After a row that ends the process, starts again without it.
Trace edge_trace(const std::string& library) {
  std::vector<std::string> arguments = {"edges"};
  std::map<std::string, std::string> fatal;
  for (;;) {
    Attempt whole = attempt(library, arguments);
    for (Step& step : whole.steps) {
      if (fatal.contains(step.detail)) step.result = fatal[step.detail];
    }
    const Step& last = whole.steps.back();
    if (whole.finished || !last.detail.starts_with("row ") || std::ssize(fatal) == kMaxRestarts) {
      return whole.steps;
    }
    fatal[last.detail] = last.result;
    arguments.push_back(last.detail.substr(last.detail.find(' ') + 1));
  }
}

/// Each distinct mismatch once, with a count and its first place.
class Mismatches {
 public:
  void add(const Step& step, std::size_t place, const std::string& difference) {
    const std::string what = step.call + "(" + step.words + "): " + difference;
    if (counts_[what]++ > 0) return;
    order_.emplace_back(what, step.unit + ", step " + std::to_string(place) + ", " + step.detail);
  }

  [[nodiscard]] testing::AssertionResult none() const {
    if (order_.empty()) return testing::AssertionSuccess();
    auto failure = testing::AssertionFailure() << order_.size() << " distinct mismatches";
    for (const auto& [what, where] : order_) {
      failure << "\n" << what << "  [" << counts_.at(what) << "x, first in " << where << "]";
    }
    return failure;
  }

 private:
  std::map<std::string, int> counts_;
  std::vector<std::pair<std::string, std::string>> order_;
};

/// Hashes differ each time, and would keep like mismatches apart.
std::string in_words(const Step& step) {
  if (step.call != "contents") return step.result;
  return step.fits_model() ? "right" : "wrong";
}

std::map<std::string, Trace> by_unit(const Trace& trace) {
  std::map<std::string, Trace> units;
  for (const Step& step : trace) units[step.unit].push_back(step);
  return units;
}

testing::AssertionResult follows_model(const Trace& trace) {
  Mismatches mismatches;
  for (const auto& [unit, steps] : by_unit(trace)) {
    for (std::size_t i = 0; i < steps.size(); ++i) {
      const Step& step = steps[i];
      if (step.fits_model()) continue;
      const std::string wanted = step.call == "contents" ? "" : ", model " + step.model;
      mismatches.add(step, i, in_words(step) + wanted);
    }
  }
  return mismatches.none();
}

testing::AssertionResult agree(const Trace& native, const Trace& brokered) {
  Mismatches mismatches;
  std::map<std::string, Trace> brokered_units = by_unit(brokered);
  for (const auto& [unit, steps] : by_unit(native)) {
    const Trace& others = brokered_units[unit];
    for (std::size_t i = 0; i < steps.size(); ++i) {
      const Step& step = steps[i];
      if (i == others.size() || others[i].call != step.call) {
        mismatches.add(step, i, "the brokered trace does not get here");
        break;
      }
      // NVIDIA's cuGetProcAddress may give a function whose name cannot be found.
      if (step.result == others[i].result || step.result == "not exported") continue;
      mismatches.add(step, i, "native " + in_words(step) + ", brokered " + in_words(others[i]));
    }
  }
  return mismatches.none();
}

void compare(const std::function<Trace(const std::string&)>& trace_of) {
  const Trace brokered = trace_of(drop_in());
  if (!on_gpu()) {
    EXPECT_TRUE(follows_model(brokered));
    return;
  }
  const Trace native = trace_of(kNative);
  EXPECT_TRUE(agree(native, brokered));
  EXPECT_TRUE(follows_model(native)) << "NVIDIA's driver is right, so correct the model";
}

TEST(Comparison, ListsEveryDistinctMismatchOnce) {
  const Step good{"1", "cuMemFree", "null", "", "SUCCESS", "SUCCESS"};
  const Step refused{"1", "cuMemAlloc", "zero", "", "ERROR", "INVALID_VALUE"};
  Step bad = good;
  bad.result = "UNKNOWN_CODE";
  Step accepted = refused;
  accepted.result = "SUCCESS";
  const Trace right = {good, good, refused};
  const Trace wrong = {bad, bad, accepted};
  EXPECT_TRUE(agree(right, right));
  EXPECT_TRUE(follows_model(right));
  EXPECT_FALSE(agree(right, {good}));
  EXPECT_THAT(follows_model(wrong).message(), testing::StartsWith("2 distinct"));
  EXPECT_THAT(
      agree(right, wrong).message(),
      testing::AllOf(HasSubstr("cuMemFree(null): native SUCCESS, brokered UNKNOWN_CODE  [2x"),
                     HasSubstr("cuMemAlloc(zero): native INVALID_VALUE, brokered SUCCESS")));
}

class Differential : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(Differential);

TEST_P(Differential, RandomSequences) {
  compare([](const std::string& library) { return random_trace(library, 40); });
}

TEST_P(Differential, EdgeCalls) { compare(edge_trace); }

TEST_P(Differential, Symbols) {
  if (!on_gpu()) GTEST_SKIP() << "needs NVIDIA's driver";
  std::set<std::string> missing;
  for (const Step& step : attempt(kNative, {"exports"}).steps) missing.insert(step.call);
  EXPECT_GT(missing.size(), 500U);
  for (const Step& step : attempt(drop_in(), {"exports"}).steps) missing.erase(step.call);
  EXPECT_TRUE(missing.empty()) << testing::PrintToString(missing);
  compare([](const std::string& library) { return attempt(library, {"lookups"}).steps; });
}

}  // namespace
}  // namespace ctxbroker::test
