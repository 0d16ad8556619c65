#include <thread>

#include "broker/driver/output_text.hpp"
#include "output_kernels.hpp"
#include "tests/broker/driver/driver_fixture.hpp"
#include "tests/support/process.hpp"
#include "unlinked_output_kernels.hpp"

namespace ctxbroker::broker {
namespace {

using namespace std::chrono_literals;
using testing::EndsWith;
using testing::HasSubstr;

constexpr std::array<unsigned, 2> kOneThread{1, 1};

std::vector<std::string> lines_of(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

class Output : public DriverFixture {
 protected:
  /// What a session has.
  struct Client {
    Client(Driver& driver, LoadedImage& image)
        : output(driver.create_output()),
          fails(kernel(image, "fails", output.get())),
          stores(kernel(image, "stores", output.get())),
          says(kernel(image, "says", output.get())),
          stream(driver.create_stream(0)) {}
    Client(const Client&) = delete;
    ~Client() { recover(); }

    [[nodiscard]] std::string await_asserts() const {
      std::string text;
      EXPECT_TRUE(test::eventually([&] { return !(text = output->failed_asserts()).empty(); }));
      return text;
    }
    void recover() const {
      const Lease released = output->release();
      finish(*stream);
    }
    [[nodiscard]] std::string printed() const {
      finish(*stream);
      return output->take_printed();
    }

    std::unique_ptr<KernelOutput> output;
    std::unique_ptr<DriverFunction> fails, stores, says;
    std::unique_ptr<DriverStream> stream;
  };

  void SetUp() override {
    DriverFixture::SetUp();
    if (IsSkipped()) return;
    const CodeCache::Use entry = add(output_kernels(), unlinked_output_kernels());
    ASSERT_TRUE(entry->image->shareable());
    EXPECT_EQ(entry->image->facts.value().not_restorable, "");
    image = cache->copy_for_session(entry, log);
    one.emplace(*driver, *image);
    other.emplace(*driver, *image);
  }

  /// What a kernel of the first client prints.
  template <class... Arguments>
  std::string run(const std::string& name, std::array<unsigned, 2> sizes,
                  const Arguments&... arguments) {
    launch(*one->stream, *kernel(*image, name, one->output.get()), sizes, arguments...);
    return one->printed();
  }

  [[nodiscard]] int flag(int index) const { return std::atomic_ref(pinned<int>()[index]).load(); }

  std::shared_ptr<LoadedImage> image;
  std::optional<Client> one, other;
};

TEST_P(Output, AFailedAssertHoldsItsStreamUntilReleasedAndAgainLater) {
  for (unsigned round = 1; round <= 3; ++round) {
    launch(*one->stream, *one->fails, {4, 64}, 130 + round, 130 + round);
    launch(*one->stream, *one->stores, kOneThread, pinned<int>(), round);
    EXPECT_THAT(lines_of(one->await_asserts()),
                testing::ElementsAre(EndsWith(
                    ipc::text("output_kernels.cu:13: void fails(unsigned int, unsigned "
                              "int): block: [2,0,0], thread: [",
                              2 + round, ",0,0] Assertion `i < first || i > last` failed."))));
    std::this_thread::sleep_for(20ms);
    EXPECT_EQ(flag(0), round - 1);
    EXPECT_EQ(other->output->failed_asserts(), "");
    one->recover();
    EXPECT_EQ(flag(0), round);
    EXPECT_EQ(one->output->failed_asserts(), "");
  }
}

TEST_P(Output, AMillionThreadsFail) {
  for (int round = 0; round < 3; ++round) {
    launch(*one->stream, *one->fails, {4096, 256}, 0U, ~0U);
    const std::vector<std::string> lines = lines_of(one->await_asserts());
    EXPECT_EQ(lines.size(), on_gpu() ? 32U : 1U);
    EXPECT_THAT(lines, testing::Each(EndsWith("Assertion `i < first || i > last` failed.")));
    launch(*other->stream, *other->says, kOneThread, round);
    EXPECT_EQ(other->printed(), ipc::text("number ", round, '\n'));
    EXPECT_FALSE(one->stream->idle());
    one->recover();
  }
}

TEST_P(Output, EachFailingGridStays) {
  const std::unique_ptr<DriverStream> second = driver->create_stream(0);
  for (DriverStream* stream : {one->stream.get(), second.get()})
    launch(*stream, *one->fails, {1, 32}, 1U, 1U);
  launch(*other->stream, *other->fails, {1, 32}, 1U, 1U);
  EXPECT_TRUE(
      test::eventually([&] { return lines_of(one->output->failed_asserts()).size() == 2; }));
  EXPECT_EQ(lines_of(other->await_asserts()).size(), 1U);
  std::this_thread::sleep_for(20ms);
  EXPECT_FALSE(one->stream->idle() || second->idle());
  const Lease released = one->output->release();
  finish(*one->stream);
  finish(*second);
  EXPECT_FALSE(other->stream->idle());
}

TEST_P(Output, AssertsThatFailDuringAReleaseDoNotStay) {
  for (int i = 0; i < 3; ++i) launch(*one->stream, *one->fails, {64, 64}, 7U, 900U);
  std::ignore = one->await_asserts();
  one->recover();
  EXPECT_EQ(one->output->failed_asserts(), "");
}

TEST_P(Output, NeighboursGoOnButWorkThatWaitsForTheOffenderDoesNot) {
  // Twice as many as the host driver has queues.
  std::vector<std::unique_ptr<DriverStream>> neighbours(16);
  for (auto& stream : neighbours) stream = driver->create_stream(0);
  const std::unique_ptr<DriverStream> waiter = driver->create_stream(0);
  launch(*one->stream, *one->fails, kOneThread, 0U, 0U);
  launch(*one->stream, *one->stores, kOneThread, pinned<int>(), 1);
  waiter->wait(*one->stream->record(false));
  launch(*waiter, *one->stores, kOneThread, pinned<int>(), 2);
  std::ignore = one->await_asserts();
  for (auto& stream : neighbours) {
    launch(*stream, *other->stores, kOneThread, pinned<int>() + 1, 3);
    finish(*stream);
  }
  EXPECT_EQ(flag(0), 0);
  one->recover();
  finish(*waiter);
  EXPECT_EQ(flag(0), 2);
}

TEST_P(Output, ALaterOutputStartsEmpty) {
  launch(*one->stream, *one->says, kOneThread, 1);
  launch(*one->stream, *one->fails, {1, 64}, 0U, 63U);
  std::ignore = one->await_asserts();
  one.emplace(*driver, *image);
  EXPECT_EQ(one->output->failed_asserts(), "");
  EXPECT_EQ(run("says", kOneThread, 2), "number 2\n");
  launch(*one->stream, *one->fails, {1, 64}, 9U, 9U);
  EXPECT_THAT(lines_of(one->await_asserts()), testing::ElementsAre(HasSubstr("thread: [9,0,0]")));
}

TEST_P(Output, TextGoesToItsOwnSessionInOrder) {
  std::string expected;
  for (int i = 0; i < 100; ++i) {
    launch(*one->stream, *one->says, kOneThread, i);
    launch(*other->stream, *other->says, kOneThread, i);
    expected += ipc::text("number ", i, '\n');
  }
  EXPECT_EQ(one->printed(), expected);
  EXPECT_EQ(other->printed(), expected);
  EXPECT_EQ(one->printed(), "");
  EXPECT_EQ(run("greets", kOneThread), "hello\n!");
}

TEST_P(Output, GraphsAndTheirUpdatesReport) {
  GraphDescription description;
  description.nodes = {{work(*one->says, kOneThread, 1)}, {work(*one->says, kOneThread, 2), {0}}};
  const std::unique_ptr<DriverGraph> graph = driver->create_graph(std::move(description));
  one->stream->launch_graph(*graph);
  graph->update(0, work(*one->says, kOneThread, 3));
  one->stream->launch_graph(*graph);
  EXPECT_EQ(one->printed(), "number 1\nnumber 2\nnumber 3\nnumber 2\n");
  graph->update(0, work(*one->fails, {2, 32}, 33U, 33U));
  for (int round = 0; round < 2; ++round) {
    one->stream->launch_graph(*graph);
    EXPECT_THAT(one->await_asserts(), HasSubstr("block: [1,0,0], thread: [1,0,0]"));
    EXPECT_EQ(one->output->take_printed(), "");
    one->recover();
    EXPECT_EQ(one->printed(), "number 2\n");
  }
}

TEST_P(Output, FormatsAsCudaDoes) {
  char* const text = pinned<char>() + 64;
  std::ranges::copy("text", text);
  EXPECT_EQ(run("formats", kOneThread, text, pinned<int>()),
            "text|      ab|te    |7   |3.14|x|%\n"
            "-3 -1099511627776 9223372036854775808 0xff +0042 0x1234 1.500000e+00 0.25\n");
  if (!on_gpu()) return;
  EXPECT_EQ(flag(0), 8);
  EXPECT_EQ(flag(1), 8);
}

TEST_P(Output, APrintKeepsItsCallersRegisters) {
  constexpr unsigned kThreads = 2048;
  const std::span values(pinned<unsigned>(), std::size_t{8} * kThreads);
  std::vector<unsigned> expected;
  std::multiset<std::string> expected_lines;
  for (unsigned i = 0; i < values.size(); ++i) {
    expected.push_back(values[i] = i);
    for (unsigned round = 0; round < i / 8 % 5; ++round) {
      expected.back() = expected.back() * 3 + i % 8;
      if (i % 8 == 0) expected_lines.insert(ipc::text(i / 8, i / 8 % 2 == 0 ? " even" : " odd"));
    }
  }
  const std::vector<std::string> lines =
      lines_of(run("keeps_values", {kThreads / 256, 256}, values.data()));
  EXPECT_TRUE(std::multiset(lines.begin(), lines.end()) == expected_lines);
  EXPECT_TRUE(std::ranges::equal(values, expected));
}

TEST_P(Output, AKernelWithALargeFramePrintsAndAsserts) {
  EXPECT_EQ(run("deep", kOneThread, 3), "9 1565193\n");
  launch(*one->stream, *kernel(*image, "deep", one->output.get()), kOneThread, 2);
  EXPECT_THAT(one->await_asserts(), HasSubstr("step != 2"));
  EXPECT_EQ(one->output->take_printed(), "4 1043462\n");
}

TEST_P(Output, AKernelWithManyBytesOfParametersPrints) {
  std::array<char, 4032> block{};
  block.back() = 9;
  EXPECT_EQ(run("takes_much", kOneThread, char{4}, block), "4 9\n");
}

TEST_P(Output, AFloodLosesOnlyItsOwnTextAndSaysSo) {
  launch(*one->stream, *kernel(*image, "floods", one->output.get()), {256, 256}, 3);
  finish(*one->stream);
  launch(*other->stream, *other->says, kOneThread, 1);
  EXPECT_EQ(other->printed(), "number 1\n");
  const std::string text = one->printed();
  EXPECT_TRUE(text.ends_with(kDroppedPrintsLine));
  const std::vector<std::string> lines = lines_of(text);
  EXPECT_GT(lines.size(), 90'000U);
  EXPECT_EQ(std::ranges::count_if(lines,
                                  [](const std::string& line) {
                                    return !line.starts_with("thread ") ||
                                           !line.ends_with("of users");
                                  }),
            1);
  // The ring wraps, and is read while it is written.
  launch(*one->stream, *kernel(*image, "floods", one->output.get()), {64, 256}, 4);
  std::string later;
  while (!one->stream->idle()) later += one->output->take_printed();
  EXPECT_EQ(lines_of(later + one->printed()).size(), 64U * 256 * 4);
}

INSTANTIATE_TEST_SUITE_P(Drivers, Output, testing::ValuesIn(DriverFixture::kSettings),
                         DriverFixture::name_of);

}  // namespace
}  // namespace ctxbroker::broker
