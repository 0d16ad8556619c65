#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <system_error>

#include "util/hash.hpp"
#include "util/hex.hpp"
#include "util/printable.hpp"
#include "util/setting.hpp"
#include "util/spawn.hpp"

namespace ctxbroker::util {
namespace {

std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}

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

TEST(Printable, IsCutBetweenCharacters) {
  EXPECT_EQ(printable("a語b", Newlines::kEscape, 2), "a語...");
  EXPECT_EQ(printable("ab", Newlines::kEscape, 2), "ab");
}

TEST(Hex, HasTwoLowerCaseDigitsForEachByte) {
  EXPECT_EQ(to_hex(bytes_of({"\x00\x0a\xf1", 3})), "000af1");
}

TEST(Hashes, HaveThePublishedValues) {
  EXPECT_EQ(hash_bytes(bytes_of("a")), 0xaf63dc4c8601ec8c);
  EXPECT_EQ(split_mix(0, 0), 0xe220a8397b1dcdaf);
  EXPECT_EQ(split_mix(0, 1), 0x6e789e6aa1b965f4);
}

TEST(Settings, CountAsUnsetWhenEmptyUnlessAsked) {
  constexpr const char* kName = "CTXBROKER_TEST_SETTING";
  EXPECT_EQ(setting_even_if_empty(kName), std::nullopt);
  setenv(kName, "", 1);
  EXPECT_EQ(setting(kName, "fallback"), "fallback");
  EXPECT_EQ(setting_even_if_empty(kName), "");
  setenv(kName, "value", 1);
  EXPECT_EQ(setting(kName, "fallback"), "value");
  unsetenv(kName);
}

TEST(Spawn, PassesArgumentsEnvironmentAndDescriptors) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const pid_t child = spawn({.program = "sh",
                             .arguments = {"sh", "-c", "echo $0 $WORD", "one"},
                             .environment = {{"WORD=two"}},
                             .descriptors = {{ends[1], STDOUT_FILENO}}});
  ASSERT_EQ(waitpid(child, nullptr, 0), child);
  std::array<char, 20> output{};
  ASSERT_GT(read(ends[0], output.data(), output.size() - 1), 0);
  EXPECT_STREQ(output.data(), "one two\n");
  EXPECT_THROW((void)spawn({.program = "/no/such/program", .arguments = {"x"}}), std::system_error);
}

}  // namespace
}  // namespace ctxbroker::util
