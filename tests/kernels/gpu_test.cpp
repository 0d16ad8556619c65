// The GPU build of the kernels, against the host build. Skipped without a GPU.
#include "tests/kernels/gpu.hpp"

#include <gtest/gtest.h>

#include <iostream>

#include "kernels/collective.hpp"
#include "tests/kernels/scenario.hpp"

namespace ctxbroker::kernels::test {
namespace {

class GpuKernels : public testing::Test {
 protected:
  void SetUp() override {
    gpu_ = Gpu::open();
    if (!gpu_) GTEST_SKIP() << "no GPU";
  }

  Gpu& gpu() { return *gpu_; }

  template <class Work>
  void run(const Work& work) {
    gpu().launch(plan_for_gpu(work, gpu().multiprocessors()));
  }

  /// Runs the work on its planned grid, and on one that must loop.
  template <class Work>
  Check<Work> matches_the_host() {
    return [this](const Scenario<Work>& scenario) {
      const Memory expected = memory_after(scenario, [](const Work& work) { run_on_host(work); });
      const std::uint64_t base = gpu().scratch(expected.size());
      const GpuLaunch planned =
          plan_for_gpu(placed_at(base, scenario.work), gpu().multiprocessors());
      const GpuLaunch odd{planned.kernel, 3, 3, 33, planned.parameters};
      for (const GpuLaunch& launch : {planned, odd}) {
        SCOPED_TRACE(launch.kernel + " in blocks of " + std::to_string(launch.threads));
        Memory actual;
        // Caught here, so that the report of a driver error names the scenario.
        ASSERT_NO_THROW({
          gpu().upload(base, scenario.memory);
          gpu().launch(launch);
          actual = gpu().download(base, expected.size());
        });
        ASSERT_TRUE(same_bytes(actual, expected));
      }
    };
  }

 private:
  std::unique_ptr<Gpu> gpu_;
};

TEST_F(GpuKernels, SmallWorlds) { for_each_small_world(matches_the_host<Collective>()); }
TEST_F(GpuKernels, LargeWorlds) { for_each_large_world(matches_the_host<Collective>()); }
TEST_F(GpuKernels, LongBuffers) { for_each_long_buffer(matches_the_host<Collective>()); }
TEST_F(GpuKernels, NarrowFloats) { for_each_narrow_float(matches_the_host<Collective>()); }
TEST_F(GpuKernels, Fills) { for_each_fill(matches_the_host<Fill>()); }
TEST_F(GpuKernels, Boxes) { for_each_box(matches_the_host<BoxCopy>()); }

TEST_F(GpuKernels, AllLoadAndUseNoLocalMemory) {
  for (const std::string& name : gpu_kernel_names())
    EXPECT_EQ(gpu().local_bytes_of(name), 0) << name;
}

TEST_F(GpuKernels, ReachPastFourGibibytes) {
  constexpr std::uint64_t kCount = (1ULL << 32) + 1001;
  constexpr std::uint64_t kSpacing = (1ULL << 32) + 4096;
  if (gpu().free_bytes() < 3 * kSpacing) GTEST_SKIP() << "needs 12 GiB of free GPU memory";
  const std::uint64_t a = gpu().scratch(2 * kSpacing);
  const std::uint64_t b = a + kSpacing;
  const auto expect_b_holds = [&](std::uint8_t value) {
    EXPECT_TRUE(same_bytes(gpu().download(b, 4096), Memory(4096, value)));
    Memory end(4096, value);  // Straddles 2^32, and is followed by a guard.
    end.resize(end.size() + 64, 0xee);
    EXPECT_TRUE(same_bytes(gpu().download(b + kCount - 4096, end.size()), end));
  };

  run(Fill{a, 2 * kSpacing, 0xee, 1});
  run(Fill{a, kCount, 3, 1});
  run(Collective{Pattern::kGather, Element::kUint8, Fold::kSum, kCount, {{a}}, {b}});
  expect_b_holds(3);
  run(Collective{Pattern::kReduce, Element::kUint8, Fold::kSum, kCount, {{a}, {b}}, {b}});
  expect_b_holds(6);
  run(Collective{Pattern::kReduce, Element::kUint8, Fold::kSum, kCount, {{a + 1}, {b}}, {b}});
  EXPECT_EQ(gpu().download(b + kCount - 2, 3), (Memory{9, 6 + 0xee, 0xee}));
}

TEST_F(GpuKernels, KeepUpWithADeviceCopy) {
  constexpr std::size_t kRanks = 4;
  constexpr std::size_t kBytes = 25 << 20;  // Each rank's larger buffer.
  const std::uint64_t inputs = gpu().scratch(2 * kRanks * kBytes);
  const std::uint64_t outputs = inputs + kRanks * kBytes;
  run(Fill{inputs, kRanks * kBytes / 4, 0x3f9d'3fb7, 4});
  const double copy = gpu().microseconds([&] { gpu().copy(outputs, inputs, kRanks * kBytes); });

  const auto expect_fast = [&](const char* name, Pattern pattern, Element element, Fold fold) {
    const std::size_t blocks = pattern == Pattern::kReduce ? 1 : kRanks;
    Collective work{pattern, element, fold, kBytes / blocks / size_of(element)};
    for (std::size_t rank = 0; rank < kRanks; ++rank) {
      work.inputs.push_back({inputs + rank * kBytes});
      work.outputs.push_back(outputs + rank * kBytes);
    }
    const GpuLaunch launch = plan_for_gpu(work, gpu().multiprocessors());
    const double took = gpu().microseconds([&] { gpu().launch(launch); });
    std::cout << name << ": " << took << " us; a copy of 100 MiB: " << copy << " us\n";
    EXPECT_LT(took, 1.5 * copy) << name;
  };
  expect_fast("float32 all-reduce", Pattern::kReduce, Element::kFloat32, Fold::kSum);
  expect_fast("float32 average", Pattern::kReduce, Element::kFloat32, Fold::kAvg);
  expect_fast("bfloat16 all-reduce", Pattern::kReduce, Element::kBfloat16, Fold::kSum);
  expect_fast("reduce-scatter", Pattern::kReduceScatter, Element::kFloat32, Fold::kSum);
  expect_fast("all-gather", Pattern::kGather, Element::kFloat32, Fold::kSum);
  expect_fast("all-to-all", Pattern::kAllToAll, Element::kFloat32, Fold::kSum);
}

}  // namespace
}  // namespace ctxbroker::kernels::test
