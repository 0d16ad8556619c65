// Runs each fuzz target on its seeds and on mutations of them, with no need for libFuzzer.
#include "tests/fuzz/fuzz.hpp"

#include <gtest/gtest.h>

#include <random>

namespace ctxbroker::fuzz {

void PrintTo(const Target* target, std::ostream* out) { *out << target->name; }

namespace {

/// `other` lends its parts.
void mutate(Blob& input, const Blob& other, std::mt19937& random) {
  constexpr std::array<std::uint64_t, 6> kEdges{0, 1, 1ULL << 31, ~0U, 1ULL << 63, ~0ULL};
  if (input.empty()) return;
  const std::size_t at = random() % input.size();
  const std::size_t room = input.size() - at;
  switch (random() % 6) {
    case 0:
      input.resize(at);
      break;
    case 1:
      input.resize(at);
      ipc::append(input, Bytes(other).subspan(random() % other.size()));
      break;
    case 2:
      std::memcpy(&input[at], &kEdges[random() % kEdges.size()], std::min<std::size_t>(room, 8));
      break;
    case 3:
      input[at] = static_cast<std::byte>(random());
      break;
    default:
      input[at] ^= std::byte{1} << random() % 8;
  }
}

using Fuzz = testing::TestWithParam<const Target*>;

TEST_P(Fuzz, HasNoFinding) {
  const Target& target = *GetParam();
  const std::vector<Blob> seeds = target.seeds();
  for (const Blob& seed : seeds) target.run(seed);
  std::mt19937 random(1);
  for (int run = 0; run < target.quick_runs; ++run) {
    Blob input = seeds[random() % seeds.size()];
    for (auto changes = 1 + random() % 3; changes > 0; --changes) {
      const Blob& other = seeds[random() % seeds.size()];
      mutate(input, other, random);
    }
    target.run(input);
  }
}

INSTANTIATE_TEST_SUITE_P(On, Fuzz, testing::ValuesIn(kTargets), testing::PrintToStringParamName());

}  // namespace
}  // namespace ctxbroker::fuzz
