#include "broker/driver/split_work.hpp"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

namespace ctxbroker::broker {
namespace {

constexpr std::uint64_t kPiece = 64;

std::uint64_t before_edge(Address address, std::uint64_t size) {
  return std::min(size, kPiece - address % kPiece);
}

TEST(SplitWork, ThePartsOfABoxCopyWhatItDoesAndCrossNoEdge) {
  std::mt19937 random(1);
  std::vector<std::uint8_t> source(20'000);
  std::iota(source.begin(), source.end(), 1);
  for (int run = 0; run < 300; ++run) {
    std::vector<std::uint8_t> whole(source.size());
    std::vector<std::uint8_t> in_parts(source.size());
    ipc::Box box{
        .width = 1 + random() % 150, .height = 1 + random() % 6, .depth = 1 + random() % 4};
    const auto end_in = [&](const std::vector<std::uint8_t>& memory, std::uint64_t salt) {
      return ipc::Pitched{reinterpret_cast<Address>(memory.data()) + salt % 90,
                          box.width + salt % 37, box.height + salt % 3};
    };
    const std::uint64_t salt = random();
    box.from = end_in(source, random());
    box.to = end_in(whole, salt);
    ipc::copy_on_host(box);
    box.to = end_in(in_parts, salt);
    for (const ipc::Box& part : split_at_edges(box, before_edge)) {
      for (const ipc::Pitched& end : {part.to, part.from}) {
        const std::uint64_t size = ipc::extent_bytes(part, end);
        ASSERT_TRUE(size > 0 && before_edge(end.address, size) == size) << run;
      }
      ipc::copy_on_host(part);
    }
    ASSERT_EQ(in_parts, whole) << run;
  }
}

TEST(SplitWork, AFillKeepsItsValuesWhole) {
  const ipc::Fill fill{.to = 56, .count = 5, .value = 9, .width = 4, .rows = 2, .pitch = 24};
  std::vector<std::array<std::uint64_t, 3>> parts;
  for (const ipc::Fill& part : split_at_edges(fill, before_edge))
    parts.push_back({part.to, part.count, part.rows});
  EXPECT_EQ(parts, (decltype(parts){{56, 2, 1}, {64, 3, 1}, {80, 5, 1}}));
}

}  // namespace
}  // namespace ctxbroker::broker
