// What CUDA promises about memory when a call returns.
#include "tests/clientlib/cuda/graph/support.hpp"

namespace ctxbroker::test {
namespace {

constexpr std::size_t kMiB = 1 << 20;
constexpr std::size_t kBlock = 4 * kMiB;
constexpr std::size_t kBlocks = 12;

class Promises : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(Promises);

/// Has room for kBlocks blocks, but not twice.
void share_a_limit() { setenv("CTXBROKER_LIMITS", "job=67108864", 1); }

void enter() {
  OK(cuInit(0));
  OK(cuCtxSetCurrent(get(cuDevicePrimaryCtxRetain, 0)));
}

std::size_t free_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  OK(cuMemGetInfo(&free, &total));
  return free;
}

std::vector<CUdeviceptr> allocate_blocks() {
  std::vector<CUdeviceptr> blocks;
  while (blocks.size() < kBlocks) blocks.push_back(get(cuMemAlloc, kBlock));
  return blocks;
}

/// Each takes the blocks, and gives them back.
constexpr std::array<void (*)(), 4> kWaysToFree{
    [] {
      for (const CUdeviceptr block : allocate_blocks()) OK(cuMemFree(block));
    },
    [] {
      const CUdeviceptr range = get(cuMemAddressReserve, kBlocks * kBlock, 0, 0, 0);
      for (std::size_t i = 0; i < kBlocks; ++i) {
        const CUmemGenericAllocationHandle pages = get(cuMemCreate, kBlock, &kPhysical, 0);
        OK(cuMemMap(range + i * kBlock, kBlock, 0, pages, 0));
        OK(cuMemRelease(pages));
      }
      OK(cuMemUnmap(range, kBlocks * kBlock));
    },
    [] {
      OK(cuMemFreeAsync(get(cuMemAllocAsync, kBlocks * kBlock, nullptr), nullptr));
      OK(cuStreamSynchronize(nullptr));
    },
    [] {
      CUcontext context = get(cuCtxCreate, nullptr, 0U, 0);
      allocate_blocks();
      OK(cuCtxDestroy(context));
    }};

TEST_P(Promises, FreedMemoryIsThereForOtherProcessesOnReturn) {
  constexpr std::size_t kRounds = 10 * kWaysToFree.size();
  Peer giver([](const Line& line) {
    share_a_limit();
    enter();
    for (std::size_t round = 0; round < kRounds; ++round) {
      line.await();
      kWaysToFree[round % kWaysToFree.size()]();
      line.notify();
    }
    line.await();
  });
  in_processes(1, [&](int) {
    share_a_limit();
    enter();
    for (std::size_t round = 0; round < kRounds; ++round) {
      giver.notify();
      giver.await();
      ASSERT_EQ(free_bytes(), 64 * kMiB) << round;
      OK(cuMemFree(get(cuMemAlloc, kBlocks * kBlock)));
    }
  });
  giver.notify();
  giver.finish();
}

TEST_P(Promises, AReapedProcessHasNoMemory) {
  constexpr int kRounds = 8;
  Peer taker([](const Line& line) {
    share_a_limit();
    enter();
    line.notify();
    for (int round = 0; round < kRounds; ++round) {
      line.await();
      if (round % 2 == 0) {
        EXPECT_EQ(free_bytes(), 64 * kMiB);
      }
      OK(cuMemFree(get(cuMemAlloc, kBlocks * kBlock)));
      line.notify();
    }
  });
  taker.await();
  for (int round = 0; round < kRounds; ++round) {
    in_processes(1, [](int) {
      share_a_limit();
      const Client client;
      allocate_blocks();
      client.dawdle(client.stream);  // The broker keeps the memory until this has ended.
    });
    taker.notify();
    taker.await();
  }
  taker.finish();
}

CLIENT_TEST(Promises, ACopyFromHostToHostIsCompleteOnReturn) {
  auto* const pinned = static_cast<std::uint32_t*>(get(cuMemAllocHost, 2 * kBytes));
  Words pageable(2 * kWords);
  std::uint32_t value = 0;
  for (std::uint32_t* const from : {pinned, pageable.data()}) {
    for (std::uint32_t* const to : {pinned + kWords, pageable.data() + kWords}) {
      std::fill_n(from, kWords, ++value);
      client.dawdle(client.stream);
      OK(cuMemcpyAsync(address_of(to), address_of(from), kBytes, client.stream));
      EXPECT_THAT(Words(to, to + kWords), Each(value));
    }
  }
  const CUdeviceptr device = filled(9);
  Latch latch;
  latch.hold(client.stream);
  OK(cuMemcpyAsync(address_of(pinned), device, kBytes, client.stream));
  EXPECT_NE(pinned[0], 9U) << "a download still does not wait";
  latch.open();
  OK(cuStreamSynchronize(client.stream));
  EXPECT_EQ(pinned[0], 9U);
}

CLIENT_TEST(Promises, LargeReservationsFillTheWholeBandAndReuseItsGaps) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer forbids the band";
#endif
  constexpr std::size_t kSize = std::size_t{1} << 40;
  std::vector<CUdeviceptr> ranges;
  for (CUdeviceptr range = 0; cuMemAddressReserve(&range, kSize, 0, 0, 0) == CUDA_SUCCESS;)
    ranges.push_back(range);
  ASSERT_GE(ranges.size(), 62U);
  OK(cuMemAddressFree(ranges[20], kSize));
  const CUdeviceptr again = get(cuMemAddressReserve, kSize, 0, 0, 0);
  EXPECT_EQ(again, ranges[20]);
  map_page(again, get(cuMemCreate, kPage, &kPhysical, 0));
  OK(cuMemsetD32Async(again, 3, kWords, client.stream));
  EXPECT_THAT(read(again, client.stream), Each(3U));
}

}  // namespace
}  // namespace ctxbroker::test
