#include <gtest/gtest.h>
#include <sys/mman.h>

#include <random>

#include "ipc/memory/address_space.hpp"
#include "ipc/memory/free_list.hpp"
#include "ipc/memory/range_map.hpp"
#include "ipc/segment.hpp"
#include "tests/ipc/failing.hpp"

namespace ctxbroker::ipc {
namespace {

TEST(FreeList, NeverHandsOutAByteTwiceAndGetsEveryArenaBack) {
  constexpr std::uint64_t kArena = 100;
  std::mt19937 random(4);
  FreeList list;
  for (std::uint64_t arena = 0; arena < 3; ++arena) list.add_arena(arena * kArena, kArena);
  std::vector<bool> used(3 * kArena);
  std::vector<std::pair<std::uint64_t, std::uint64_t>> taken;
  const auto give_one = [&] {
    std::swap(taken[random() % taken.size()], taken.back());
    const auto [address, size] = taken.back();
    taken.pop_back();
    std::fill_n(used.begin() + address, size, false);
    const auto arena = used.begin() + address / kArena * kArena;
    EXPECT_EQ(list.give(address, size).has_value(), std::count(arena, arena + kArena, true) == 0);
  };
  for (int round = 0; round < 5000; ++round) {
    if (!taken.empty() && random() % 2 == 0) give_one();
    const std::uint64_t size = 1 + random() % 40;
    const auto address = list.take(size);
    if (!address) continue;
    ASSERT_EQ(*address / kArena, (*address + size - 1) / kArena);
    ASSERT_EQ(std::count(used.begin() + *address, used.begin() + *address + size, true), 0);
    std::fill_n(used.begin() + *address, size, true);
    taken.emplace_back(*address, size);
  }
  while (!taken.empty()) give_one();
  EXPECT_FALSE(list.take(kArena + 1));
  for (int arena = 0; arena < 3; ++arena) EXPECT_TRUE(list.take(kArena));
}

TEST(RangeMap, CoversOnlySpansWithNoGap) {
  struct Range {
    std::uint64_t size;
  };
  const RangeMap<Range> ranges{{10, {10}}, {20, {5}}, {30, {5}}};
  EXPECT_TRUE(covers(ranges, 10, 15));
  EXPECT_TRUE(covers(ranges, 34, 1));
  EXPECT_TRUE(covers(ranges, 0, 0));
  EXPECT_FALSE(covers(ranges, 9, 2));
  EXPECT_FALSE(covers(ranges, 24, 7));
  EXPECT_FALSE(covers(ranges, 35, 1));
  EXPECT_FALSE(covers(ranges, 12, ~0ULL));
}

TEST(AddressReservation, IsExclusiveUntilDestroyed) {
  std::optional first(AddressReservation::anywhere(3 * kPageBytes));
  const std::uint64_t address = first->address();
  EXPECT_TRUE(is_page_range(address, first->size()));
  EXPECT_FALSE(AddressReservation::at(address + kPageBytes, kPageBytes));
  first.reset();
  EXPECT_TRUE(AddressReservation::at(address + kPageBytes, kPageBytes));
}

TEST(Segment, RefusesMemoryThatCouldShrinkOrIsTooSmall) {
  const Fd unsealed(memfd_create("test", 0));
  ASSERT_EQ(ftruncate(unsealed.get(), 4096), 0);
  EXPECT_EQ(test::code_of([&] { Segment(unsealed, 4096); }), Code::kProtocol);
  const Fd sealed = create_shared_memory("test", 4096);
  EXPECT_EQ(test::code_of([&] { Segment(sealed, 8192); }), Code::kProtocol);
  EXPECT_NE(ftruncate(sealed.get(), 0), 0);
}

}  // namespace
}  // namespace ctxbroker::ipc
