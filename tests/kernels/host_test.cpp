// The host build of the kernels, against the reference and against values worked out by hand.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <stdexcept>

#include "kernels/collective.hpp"
#include "tests/kernels/scenario.hpp"

namespace ctxbroker::kernels::test {
namespace {

/// Runs the work as the host driver does, as a GPU would, and on a grid that must loop.
template <class Work>
void matches_the_reference(const Scenario<Work>& scenario) {
  const Memory expected = expected_after(scenario.work, scenario.memory);
  const auto on_one_thread = [](const Work& work) { run_on_host(work); };
  const auto on_the_planned_grid = [](const Work& work) {
    GpuLaunch launch = plan_for_gpu(work, 132);
    if (launch.blocks_y > kMaxRanks) launch.threads = 2;  // Or there would be millions.
    emulate_on_host(launch);
  };
  const auto on_an_odd_grid = [](const Work& work) {
    GpuLaunch launch = plan_for_gpu(work, 1);
    launch.blocks_x = launch.blocks_y = launch.threads = 3;
    emulate_on_host(launch);
  };
  EXPECT_TRUE(same_bytes(memory_after(scenario, on_one_thread), expected));
  EXPECT_TRUE(same_bytes(memory_after(scenario, on_the_planned_grid), expected));
  EXPECT_TRUE(same_bytes(memory_after(scenario, on_an_odd_grid), expected));
}

TEST(HostKernels, SmallWorlds) { for_each_small_world(matches_the_reference<Collective>); }
TEST(HostKernels, LargeWorlds) { for_each_large_world(matches_the_reference<Collective>); }
TEST(HostKernels, LongBuffers) { for_each_long_buffer(matches_the_reference<Collective>); }
TEST(HostKernels, NarrowFloats) { for_each_narrow_float(matches_the_reference<Collective>); }
TEST(HostKernels, Fills) { for_each_fill(matches_the_reference<Fill>); }
TEST(HostKernels, Boxes) { for_each_box(matches_the_reference<BoxCopy>); }

/// The bits that one element from each rank folds to.
std::uint64_t fold_of(Element element, Fold fold, const std::vector<std::uint64_t>& values,
                      std::uint64_t scale = 0) {
  std::uint64_t result = 0;
  Collective work{Pattern::kReduce, element, fold, 1, {}, {std::bit_cast<std::uint64_t>(&result)}};
  for (const std::uint64_t& value : values) {
    work.inputs.push_back({std::bit_cast<std::uint64_t>(&value), scale});
  }
  run_on_host(work);
  return result;
}

std::uint64_t f32(float value) { return std::bit_cast<std::uint32_t>(value); }

TEST(HostKernels, FoldInInputOrder) {
  EXPECT_EQ(fold_of(Element::kFloat32, Fold::kSum, {f32(1), f32(1e9F), f32(-1e9F)}), f32(0));
  EXPECT_EQ(fold_of(Element::kFloat32, Fold::kSum, {f32(1e9F), f32(-1e9F), f32(1)}), f32(1));
}

TEST(HostKernels, RoundNarrowFloatsOnce) {
  EXPECT_EQ(fold_of(Element::kFloat16, Fold::kSum, {0x6800, 0x3c00, 0x3c00}), 0x6801);   // 2048+1+1
  EXPECT_EQ(fold_of(Element::kBfloat16, Fold::kSum, {0x4380, 0x3f80, 0x3f80}), 0x4381);  // 256+1+1
}

TEST(HostKernels, SaturateOnlyFloat8) {
  EXPECT_EQ(fold_of(Element::kFloat8E4M3, Fold::kSum, {0x7e, 0x7e}), 0x7e);
  EXPECT_EQ(fold_of(Element::kFloat8E5M2, Fold::kSum, {0xfb, 0xfb}), 0xfb);
  EXPECT_EQ(fold_of(Element::kFloat16, Fold::kSum, {0x7bff, 0x7bff}), 0x7c00);
}

TEST(HostKernels, AverageIntegersFromTheWrappedSumTowardZero) {
  EXPECT_EQ(fold_of(Element::kInt8, Fold::kAvg, {100, 101}), 256 - 27);
  EXPECT_EQ(fold_of(Element::kUint8, Fold::kAvg, {200, 101}), 22);
}

TEST(HostKernels, SkipNansAndOrderZerosInMinAndMax) {
  EXPECT_EQ(fold_of(Element::kFloat32, Fold::kMax, {f32(NAN), f32(-2), f32(NAN)}), f32(-2));
  EXPECT_EQ(fold_of(Element::kFloat32, Fold::kMin, {f32(NAN), f32(-NAN)}), 0x7fff'ffff);
  EXPECT_EQ(fold_of(Element::kFloat32, Fold::kMin, {f32(0.0F), f32(-0.0F)}), f32(-0.0F));
  EXPECT_EQ(fold_of(Element::kFloat32, Fold::kMax, {f32(-0.0F), f32(0.0F)}), f32(0.0F));
}

TEST(HostKernels, RoundEachScaledInputBeforeAddingIt) {
  const float x = 1 + 0x1p-23F;  // A fused multiply-add would keep the 2^-46 in its square.
  EXPECT_EQ(fold_of(Element::kFloat32, Fold::kScaledSum, {f32(x), f32(-x)}, f32(x)), f32(0));
}

TEST(HostKernels, TouchNothingForACountOfZero) {
  run_on_host(Collective{.inputs = {Input{}}, .outputs = {0}});
  run_on_host(Fill{});
}

TEST(HostKernels, RefuseALaunchThatNoPlanMade) {
  EXPECT_THROW(emulate_on_host({.kernel = "missing"}), std::invalid_argument);
  EXPECT_THROW(emulate_on_host({.kernel = gpu_kernel_names().front()}), std::invalid_argument);
}

}  // namespace
}  // namespace ctxbroker::kernels::test
