// Seeded cases that the host and the GPU both run.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <string>

#include "kernels/collective.hpp"
#include "tests/kernels/reference.hpp"

namespace ctxbroker::kernels::test {

/// Work whose addresses are offsets into `memory`. Random guard bytes surround every buffer, so
/// comparing all of `memory` afterwards also finds stray writes.
template <class Work>
struct Scenario {
  std::string name;
  Work work;
  Memory memory;
};

/// Called with each scenario of a family, until a test has failed.
template <class Work>
using Check = std::function<void(const Scenario<Work>&)>;

/// Every pattern, element and fold, with random ranks, counts and alignments, in place and not.
void for_each_small_world(const Check<Collective>& check);
/// Worlds around the change of parameter block, and up to kMaxRanks.
void for_each_large_world(const Check<Collective>& check);
/// Buffers that take many blocks, and several passes of a small grid.
void for_each_long_buffer(const Check<Collective>& check);
/// Every pair of float8s, and every 16-bit float beside a random one.
void for_each_narrow_float(const Check<Collective>& check);
void for_each_fill(const Check<Fill>& check);
void for_each_box(const Check<BoxCopy>& check);

/// The work of a scenario whose memory lies at `base`, a multiple of 16.
[[nodiscard]] Collective placed_at(std::uint64_t base, Collective collective);
[[nodiscard]] Fill placed_at(std::uint64_t base, Fill fill);
[[nodiscard]] BoxCopy placed_at(std::uint64_t base, BoxCopy box);

/// A copy of the scenario's memory, after `run` has been given the work placed in that copy.
template <class Work, class Run>
[[nodiscard]] Memory memory_after(const Scenario<Work>& scenario, Run run) {
  Memory memory = scenario.memory;
  run(placed_at(reinterpret_cast<std::uint64_t>(memory.data()), scenario.work));
  return memory;
}

/// Names the first byte that differs.
[[nodiscard]] testing::AssertionResult same_bytes(const Memory& actual, const Memory& expected);

}  // namespace ctxbroker::kernels::test
