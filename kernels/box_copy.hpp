// The body of a copy of rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/collective.hpp"
#include "kernels/portable.hpp"
#include "kernels/span.hpp"

namespace ctxbroker::kernels {

/// `to` and `from` are equal modulo `kUnit`.
template <std::size_t kUnit>
CTXBROKER_PORTABLE void copy_row(std::uint64_t to, std::uint64_t from, std::uint64_t bytes,
                                 const Thread& thread) {
  const Span body = aligned_body(to, bytes, kUnit);
  for_each_inside(body, kUnit, thread,
                  [&](std::uint64_t at) { store(to + at, load<Raw<kUnit>>(from + at)); });
  for_each_outside(body, bytes, 1, thread,
                   [&](std::uint64_t at) { store(to + at, load<Raw<1>>(from + at)); });
}

CTXBROKER_PORTABLE void run_box_copy(const BoxCopy& box, const Thread& thread) {
  CTXBROKER_NO_UNROLL
  for (std::uint64_t row = thread.row; row < box.height * box.depth; row += thread.row_stride) {
    const auto start = [&](const BoxCopy::End& end) {
      return end.address + (row / box.height * end.rows + row % box.height) * end.pitch;
    };
    const std::uint64_t to = start(box.to);
    const std::uint64_t from = start(box.from);
    if ((to ^ from) % kVectorBytes == 0) {
      copy_row<kVectorBytes>(to, from, box.width, thread);
    } else if ((to ^ from) % 4 == 0) {
      copy_row<4>(to, from, box.width, thread);
    } else {
      copy_row<1>(to, from, box.width, thread);
    }
  }
}

}  // namespace ctxbroker::kernels
