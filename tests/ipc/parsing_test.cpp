#include <gtest/gtest.h>

#include <fstream>
#include <random>
#include <sstream>

#include "ipc/folder.hpp"
#include "ipc/nvidia/gpu_name.hpp"
#include "ipc/nvidia/image.hpp"
#include "tests/ipc/failing.hpp"
#include "tests/support/process.hpp"

namespace ctxbroker::ipc {
namespace {

using test::code_of;

TEST(Printable, EscapesWhatATerminalWouldActOn) {
  EXPECT_EQ(printable("naïve 猫"), "naïve 猫");
  EXPECT_EQ(printable("a\n\x1b[2J\x7f"), "a\\x0a\\x1b[2J\\x7f");
  EXPECT_EQ(printable("\xc2\x9b"), "\\xc2\\x9b");
  EXPECT_EQ(printable("\xff\xed\xa0\x80\xe7\x8c"), "\\xff\\xed\\xa0\\x80\\xe7\\x8c");
  EXPECT_EQ(printable("\xe2\x80\xa8"), "\\xe2\\x80\\xa8");
  EXPECT_EQ(printable("abcdef", 3), "abc...");
}

TEST(GpuName, IsAnIndexAUuidOrAPrefix) {
  std::array<char, 16> bytes{'\xab', 1};
  const std::string first = format_uuid(bytes);
  bytes[1] = 2;
  const std::vector uuids{first, format_uuid(bytes)};
  EXPECT_EQ(first, "GPU-ab010000-0000-0000-0000-000000000000");
  EXPECT_TRUE(is_whole_uuid(first));
  EXPECT_EQ(find_gpu(uuids, "1"), 1U);
  EXPECT_EQ(find_gpu(uuids, first), 0U);
  EXPECT_EQ(find_gpu(uuids, "GPU-ab02"), 1U);
  for (const char* bad : {"2", "-1", "", "1x", "GPU-ab", "GPU-ff", "99999999999999999999999"}) {
    EXPECT_EQ(code_of([&] { std::ignore = find_gpu(uuids, bad); }), Code::kNoDevice) << bad;
  }
}

TEST(BrokerName, CannotLeaveTheFolder) {
  EXPECT_EQ(BrokerId(Backend::kHost, "01", "a-b_9").file(".sock"), "host-1.a-b_9.sock");
  for (const std::string& bad : {std::string("../x"), std::string(), std::string(33, 'a')}) {
    EXPECT_EQ(code_of([&] { BrokerId(Backend::kHost, "0", bad); }), Code::kInvalidValue);
  }
  EXPECT_EQ(code_of([] { BrokerId(Backend::kCuda, "GPU-../../x", "a"); }), Code::kNoDevice);
}

TEST(Image, OfTextEndsAtItsNul) {
  EXPECT_EQ(measure_image(".version 8").size, 10U);
  EXPECT_EQ(measure_image(".version 8", 4).size, 4U);
  EXPECT_EQ(measure_image("x").kind, ImageKind::kText);
}

TEST(Image, OfAFatbinEndsWhereItsHeaderSays) {
  const std::array<std::uint64_t, 8> fatbin{0x0010'0001'ba55'ed50, 24, 16ULL << 32, 8};
  EXPECT_EQ(measure_image(fatbin.data()).size, 40U);
  EXPECT_EQ(measure_image(fatbin.data()).kind, ImageKind::kFatbin);
  EXPECT_EQ(code_of([&] { std::ignore = measure_image(fatbin.data(), 39); }), Code::kInvalidImage);
}

TEST(Image, OfAnElfFileNeverReachesBeyondItsBytes) {
  std::stringstream contents;
  contents << std::ifstream(test::built("lib/libctxbroker.so")).rdbuf();
  std::string file = contents.str();
  ASSERT_EQ(measure_image(file.data(), file.size()).size, file.size());
  EXPECT_EQ(measure_image(file.data(), file.size()).kind, ImageKind::kHostLibrary);

  std::mt19937 random(3);
  int refused = 0;
  for (int round = 0; round < 2000; ++round) {
    char& byte = file[round % 2 == 0 ? 4 + random() % 60 : file.size() - 1 - random() % 1000];
    const char original = std::exchange(byte, static_cast<char>(random()));
    const Code code =
        code_of([&] { EXPECT_LE(measure_image(file.data(), file.size()).size, file.size()); });
    refused += code == Code::kInvalidImage ? 1 : 0;
    byte = original;
  }
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace ctxbroker::ipc
