#include <unistd.h>

#include <csignal>
#include <stdexcept>

#include "tests/support/sandbox.hpp"
#include "tools/common/numbers.hpp"
#include "tools/common/printable.hpp"
#include "tools/common/procfs.hpp"
#include "tools/common/worker_group.hpp"

namespace ctxbroker::tools {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Printable, KeepsText) {
  EXPECT_EQ(printable("plain \\ \"é\" 語 🙂"), "plain \\ \"é\" 語 🙂");
  EXPECT_EQ(printable("a\nb", Newlines::kKeep), "a\nb");
}

TEST(Printable, EscapesWhatSteersATerminal) {
  EXPECT_EQ(printable("\x1b[2J\r\n\x7f"), R"(\x1b[2J\x0d\x0a\x7f)");
  EXPECT_EQ(printable(std::string(1, '\0')), R"(\x00)");
  EXPECT_EQ(printable("\xc2\x9b"), R"(\xc2\x9b)");          // The one-character CSI.
  EXPECT_EQ(printable("\xe2\x80\x8f"), R"(\xe2\x80\x8f)");  // The right-to-left mark.
}

TEST(Printable, EscapesMalformedUtf8) {
  EXPECT_EQ(printable("\x80\xff"), R"(\x80\xff)");
  EXPECT_EQ(printable("\xe8\xaa"), R"(\xe8\xaa)");                  // Cut short.
  EXPECT_EQ(printable("\xe8 é"), R"(\xe8 é)");                      // Broken off.
  EXPECT_EQ(printable("\xc0\xaf"), R"(\xc0\xaf)");                  // Overlong.
  EXPECT_EQ(printable("\xed\xa0\x80"), R"(\xed\xa0\x80)");          // A surrogate.
  EXPECT_EQ(printable("\xf4\x90\x80\x80"), R"(\xf4\x90\x80\x80)");  // Past U+10FFFF.
}

TEST(Numbers, AreDecimalAndInRange) {
  EXPECT_EQ(parse_number("--n", "010", 1, 10), 10U);
  for (const char* text : {"", "0", "11", "-1", "1.5", "0x1", " 1", "18446744073709551617"}) {
    EXPECT_THROW((void)parse_number("--n", text, 1, 10), std::invalid_argument) << text;
  }
}

TEST(Numbers, SizesHaveBinaryUnits) {
  EXPECT_EQ(parse_size("--n", "100"), 100U);
  EXPECT_EQ(parse_size("--n", "4k"), 4 * kKiB);
  EXPECT_EQ(parse_size("--n", "25MiB"), 25 * kMiB);
  EXPECT_EQ(parse_size("--n", "8GB"), 8 * kGiB);
  for (const char* text : {"", "MiB", "-4", "1.5M", "4X", "4Mi", "17179869184G"}) {
    EXPECT_THROW((void)parse_size("--n", text), std::invalid_argument) << text;
  }
  EXPECT_EQ(format_size(1001), "1001 B");
  EXPECT_EQ(format_size(1025 * kKiB), "1025 KiB");
  EXPECT_EQ(format_size(25 * kMiB), "25 MiB");
}

// A group installs signal handlers, so these tests run in a child.

TEST(WorkerGroup, StopsTheOthersWhenOneThrows) {
  test::in_processes(1, [](int) {
    pid_t bystander = 0;
    {
      WorkerGroup group;
      bystander = group.spawn("bystander", WorkerGroup::hold);
      group.spawn("culprit", [] { throw std::runtime_error("no luck"); });
      EXPECT_THAT([&] { group.join(); }, ThrowsMessage<std::runtime_error>("culprit: no luck"));
    }
    EXPECT_FALSE(running(bystander));
  });
}

TEST(WorkerGroup, BlamesTheCauseAndNotAWorkerThatItBroughtDown) {
  test::in_processes(1, [](int) {
    WorkerGroup group;
    const pid_t victim = group.spawn("victim", [] { throw Error(ErrorCode::kPeerFailed, "gone"); });
    const pid_t culprit = group.spawn("culprit", WorkerGroup::hold);
    ASSERT_TRUE(test::eventually([&] { return !running(victim); }));
    kill(culprit, SIGKILL);
    EXPECT_THAT([&] { group.join(); }, ThrowsMessage<std::runtime_error>(HasSubstr("culprit")));
  });
}

TEST(WorkerGroup, SeesExitsThoughSigchldCameIgnored) {
  test::in_processes(1, [](int) {
    std::signal(SIGCHLD, SIG_IGN);
    const Shared<int> answer;
    WorkerGroup group;
    group.spawn("worker", [&] { *answer = 42; });
    group.join();
    EXPECT_EQ(*answer, 42);
  });
}

}  // namespace
}  // namespace ctxbroker::tools
