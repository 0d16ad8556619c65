// The body of kGather and kAllToAll, which move bytes whatever their type.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/collective.hpp"
#include "kernels/parameters.hpp"
#include "kernels/portable.hpp"
#include "kernels/span.hpp"

namespace ctxbroker::kernels {

/// In kGather, row i copies input i to every output. In kAllToAll, row i * outputs + j copies from
/// input i to output j. Where input j also sends to output i, the earlier of the two rows makes
/// both copies and reads both before it writes either, so that ranks can swap blocks in place.
class CopyRow {
 public:
  /// How many units of a block a thread loads before it waits for the first.
  static constexpr std::uint32_t kLoadsInFlight = 4;

  CTXBROKER_PORTABLE CopyRow(const Operands& operands, std::uint32_t row) : operands_(operands) {
    const Shape& shape = operands.shape();
    if (shape.pattern == Pattern::kGather) {
      forth_ = {operands.input(row), row * shape.block_bytes, 0, shape.outputs};
      return;
    }
    const std::uint32_t i = row / shape.outputs;
    const std::uint32_t j = row % shape.outputs;
    const bool mutual = i != j && j < shape.inputs && i < shape.outputs;
    if (mutual && i > j) return;
    forth_ = between(i, j);
    if (mutual) back_ = between(j, i);
  }

  CTXBROKER_PORTABLE void run(const Thread& thread) const {
    if (!forth_.used()) return;
    const std::uint64_t skew = skew_of(forth_) | (back_.used() ? skew_of(back_) : 0);
    if (skew % kVectorBytes == 0) {
      copy_in_units<kVectorBytes>(thread);
    } else if (skew % 4 == 0) {
      copy_in_units<4>(thread);
    } else if (skew % 2 == 0) {
      copy_in_units<2>(thread);
    } else {
      copy_in_units<1>(thread);
    }
  }

 private:
  /// A block, and the outputs that get it at `output_offset`.
  struct Route {
    std::uint64_t source = 0;
    std::uint64_t output_offset = 0;
    std::uint32_t first_output = 0;
    std::uint32_t end_output = 0;

    [[nodiscard]] CTXBROKER_PORTABLE bool used() const { return end_output != 0; }
  };

  [[nodiscard]] CTXBROKER_PORTABLE Route between(std::uint32_t i, std::uint32_t j) const {
    const std::uint64_t bytes = operands_.shape().block_bytes;
    return {operands_.input(i) + j * bytes, i * bytes, j, j + 1};
  }

  /// The address bits in which any end of `route` differs from the row's first source.
  [[nodiscard]] CTXBROKER_PORTABLE std::uint64_t skew_of(const Route& route) const {
    const std::uint64_t target = operands_.output(route.first_output) + route.output_offset;
    const bool fans_out = route.end_output - route.first_output > 1;
    return (route.source ^ forth_.source) | (target ^ forth_.source) |
           (fans_out ? operands_.shape().output_skew : 0U);
  }

  template <std::size_t kUnit>
  CTXBROKER_PORTABLE void copy_in_units(const Thread& thread) const {
    const std::uint64_t bytes = operands_.shape().block_bytes;
    const Span body = aligned_body(forth_.source, bytes, kUnit);
    const std::uint64_t step = thread.stride * kUnit;
    Thread leaping = thread;
    leaping.stride *= kLoadsInFlight;
    for_each_inside(body, kUnit, leaping,
                    [&](std::uint64_t at) { copy<kUnit, kLoadsInFlight>(at, step, body.end); });
    for_each_outside(body, bytes, 1, thread, [&](std::uint64_t at) { copy<1, 1>(at, 0, bytes); });
  }

  /// Copies up to `kCount` units that lie `step` apart, from `at` and before `end`.
  template <std::size_t kUnit, std::size_t kCount>
  CTXBROKER_PORTABLE void copy(std::uint64_t at, std::uint64_t step, std::uint64_t end) const {
    std::array<Raw<kUnit>, kCount> forth{};
    std::array<Raw<kUnit>, kCount> back{};
    read(forth_, forth, at, step, end);
    if (back_.used()) read(back_, back, at, step, end);
    write(forth_, forth, at, step, end);
    write(back_, back, at, step, end);
  }

  template <class Unit, std::size_t kCount>
  CTXBROKER_PORTABLE static void read(const Route& route, std::array<Unit, kCount>& units,
                                      std::uint64_t at, std::uint64_t step, std::uint64_t end) {
    CTXBROKER_UNROLL
    for (std::size_t k = 0; k < kCount; ++k) {
      if (at + k * step < end) units[k] = load<Unit>(route.source + at + k * step);
    }
  }

  template <class Unit, std::size_t kCount>
  CTXBROKER_PORTABLE void write(const Route& route, const std::array<Unit, kCount>& units,
                                std::uint64_t at, std::uint64_t step, std::uint64_t end) const {
    CTXBROKER_NO_UNROLL
    for (std::uint32_t j = route.first_output; j < route.end_output; ++j) {
      const std::uint64_t target = operands_.output(j) + route.output_offset;
      if (target == route.source) continue;
      CTXBROKER_UNROLL
      for (std::size_t k = 0; k < kCount; ++k) {
        if (at + k * step < end) store(target + at + k * step, units[k]);
      }
    }
  }

  Operands operands_;
  Route forth_;
  Route back_;
};

}  // namespace ctxbroker::kernels
