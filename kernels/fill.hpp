// The body of a fill.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/parameters.hpp"
#include "kernels/portable.hpp"
#include "kernels/span.hpp"

namespace ctxbroker::kernels {

CTXBROKER_PORTABLE void run_fill(const FillParameters& fill, const Thread& thread) {
  if (thread.row != 0) return;
  const Span body = aligned_body(fill.address, fill.bytes, kVectorBytes);
  const std::array<std::uint64_t, 2> vector{fill.word, fill.word};
  for_each_inside(body, kVectorBytes, thread,
                  [&](std::uint64_t at) { store(fill.address + at, vector); });
  for_each_outside(body, fill.bytes, 1, thread, [&](std::uint64_t at) {
    const std::uint64_t address = fill.address + at;
    store(address, static_cast<std::uint8_t>(fill.word >> (address % sizeof fill.word * 8)));
  });
}

}  // namespace ctxbroker::kernels
