#include "broker/image/code_cache.hpp"

#include <gtest/gtest.h>

#include "tests/broker/image/samples.hpp"
#include "tests/broker/paused_driver.hpp"
#include "tests/support/process.hpp"

namespace ctxbroker::broker {
namespace {

namespace samples = test::samples;

class Cache : public testing::Test {
 protected:
  /// An option makes it another image.
  CodeCache::Use add(Bytes image, std::uint32_t option = 0) {
    return cache.add(image, {{0, option}}, log);
  }
  bool has(Bytes image, std::uint32_t option = 0) {
    return cache.find(ipc::key_of_image({&image, 1}, std::array{ipc::JitOption{0, option}})) !=
           nullptr;
  }

  test::PausedDriver driver;
  DrainCoordinator coordinator;
  DeferredRelease deferred{driver, coordinator};
  CodeCache cache{
      driver, coordinator, deferred, {.bytes = 3 * samples::plain.size() + 3, .images = 5}};
  JitLog log;
};

TEST_F(Cache, SessionsShareAnImageUnlessItHasVariables) {
  const auto copy = [&](Bytes image) { return cache.copy_for_session(add(image), log); };
  EXPECT_EQ(copy(samples::plain), copy(samples::plain));
  EXPECT_NE(copy(samples::constant), copy(samples::constant));
  EXPECT_NE(copy(samples::relocatable), copy(samples::relocatable));
  EXPECT_TRUE(has(samples::constant));
  EXPECT_FALSE(has(samples::constant, 1));
}

TEST_F(Cache, ASmallImageGoesToTheGpuWhole) {
  const auto image = cache.copy_for_session(add(samples::plain), log);
  EXPECT_EQ(image->kernel("prints"), nullptr);
  image->load_kernel("plain", {});
  ASSERT_NE(image->kernel("prints"), nullptr);
  EXPECT_EQ(image->kernel("prints")->services, kDeviceOutput);
}

TEST_F(Cache, OnlyUnusedImagesCountTowardsItsBytesAndTheOldestGoesFirst) {
  const CodeCache::Use in_use = add(samples::plain, 0);
  for (std::uint32_t option = 1; option <= 3; ++option) add(samples::plain, option);
  EXPECT_TRUE(has(samples::plain, 1));
  add(samples::plain, 4);
  for (std::uint32_t option = 0; option <= 4; ++option)
    EXPECT_EQ(has(samples::plain, option), option != 2) << option;
  EXPECT_TRUE(test::eventually([&] { return driver.modules == 4; }));
}

TEST_F(Cache, SmallImagesAreBoundedByTheirNumber) {
  const Bytes text = ipc::text_bytes(".version 8.0");
  for (std::uint32_t option = 0; option < 7; ++option) add(text, option);
  for (std::uint32_t option = 0; option < 7; ++option) EXPECT_EQ(has(text, option), option >= 2);
}

TEST(ImageKey, DoesNotDependOnWhereThePartsEnd) {
  const Bytes whole = samples::plain;
  const std::array parts{whole.first(777), whole.subspan(777)};
  EXPECT_EQ(ipc::key_of_image(parts, {}), ipc::key_of_image({&whole, 1}, {}));
  EXPECT_NE(ipc::key_of_image(parts, {}), ipc::key_of_image({parts.data(), 1}, {}));
}

}  // namespace
}  // namespace ctxbroker::broker
