// Plans: their kernels, their grids and their parameter blocks.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cstring>
#include <set>
#include <stdexcept>

#include "kernels/catalog.hpp"
#include "kernels/collective.hpp"
#include "tests/kernels/scenario.hpp"

namespace ctxbroker::kernels::test {
namespace {

Collective world_of(std::size_t ranks, Pattern pattern = Pattern::kReduce, Fold fold = Fold::kSum) {
  return {pattern, Element::kFloat32,         fold,
          1,       std::vector<Input>(ranks), std::vector<std::uint64_t>(ranks)};
}

TEST(KernelPlans, NameExactlyTheListedKernels) {
  std::set<std::string> planned{plan_for_gpu(Fill{.count = 1}, 1).kernel,
                                plan_for_gpu(BoxCopy{{}, {}, 1, 1, 1}, 1).kernel};
  for_each_large_world([&](const Scenario<Collective>& scenario) {
    planned.insert(plan_for_gpu(scenario.work, 1).kernel);
  });
  const std::vector<std::string> listed = gpu_kernel_names();
  EXPECT_EQ(planned, std::set(listed.begin(), listed.end()));
}

TEST(KernelPlans, ComeWithAnAlignedFatbin) {
  std::uint32_t magic = 0;
  ASSERT_GT(gpu_image().size(), sizeof magic);
  std::memcpy(&magic, gpu_image().data(), sizeof magic);
  EXPECT_EQ(magic, 0xba55ed50);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(gpu_image().data()) % 8, 0);
}

TEST(KernelPlans, GiveSmallWorldsASmallParameterBlock) {
  EXPECT_LT(plan_for_gpu(world_of(32), 132).parameters.size(), 1024);
  const Collective largest = world_of(kMaxRanks, Pattern::kReduce, Fold::kScaledSum);
  EXPECT_LE(plan_for_gpu(largest, 132).parameters.size(), 32'764);
}

TEST(KernelPlans, StayWithinTheLimitsOfAGrid) {
  for (const Pattern pattern : {Pattern::kReduce, Pattern::kAllToAll}) {
    Collective work = world_of(kMaxRanks, pattern);
    work.count = 1ULL << 44;
    const GpuLaunch launch = plan_for_gpu(work, 132);
    EXPECT_GE(launch.blocks_x, 1);
    EXPECT_LT(launch.blocks_x, 1U << 31);
    EXPECT_LE(launch.blocks_y, 65'535);
  }
}

TEST(KernelPlans, RefuseWhatIsOutOfRange) {
  EXPECT_THROW((void)plan_for_gpu(world_of(0), 1), std::invalid_argument);
  EXPECT_THROW((void)plan_for_gpu(world_of(kMaxRanks + 1), 1), std::invalid_argument);
  EXPECT_THROW((void)plan_for_gpu(world_of(2, static_cast<Pattern>(4)), 1), std::invalid_argument);
  EXPECT_THROW((void)plan_for_gpu(Fill{.count = 1, .width = 3}, 1), std::invalid_argument);
}

template <class Parameters, class Work>
Parameters parameters_of(const Work& work) {
  Parameters parameters;
  std::memcpy(&parameters, plan_for_gpu(work, 1).parameters.data(), sizeof parameters);
  return parameters;
}

// One thread of a vast grid visits a few far-apart places, so the memory need not exist.
TEST(KernelPlans, ReachPastFourGibibytes) {
  constexpr std::uint64_t kCount = (1ULL << 32) + 64;
  constexpr std::uint64_t kFar = 1ULL << 32;
  constexpr Thread kThread{.index = 0, .stride = 1ULL << 27, .row = 0, .row_stride = 1};
  void* mapping = mmap(nullptr, 3 * kCount, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) GTEST_SKIP() << "cannot reserve 12 GiB of addresses";
  const auto* bytes = static_cast<const std::uint8_t*>(mapping);
  const auto base = reinterpret_cast<std::uint64_t>(mapping);

  run_fill(parameters_of<FillParameters>(Fill{base, kCount, 7, 1}), kThread);
  EXPECT_EQ(bytes[kFar], 7);

  Collective work{Pattern::kGather, Element::kUint8,  Fold::kSum,
                  kCount,           {{base}, {base}}, {base + kCount}};
  run_rows<CopyRow>(view_of(parameters_of<SmallParameters>(work)), kThread);
  EXPECT_EQ(bytes[2 * kCount + kFar], 7);

  work.pattern = Pattern::kReduce;
  run_rows<ReduceRow<Integer<std::uint8_t>>>(view_of(parameters_of<SmallParameters>(work)),
                                             kThread);
  EXPECT_EQ(bytes[kCount + kFar], 14);
  munmap(mapping, 3 * kCount);
}

}  // namespace
}  // namespace ctxbroker::kernels::test
