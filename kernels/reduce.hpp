// The body of kReduce and kReduceScatter. Row j folds block j of the inputs.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/collective.hpp"
#include "kernels/parameters.hpp"
#include "kernels/portable.hpp"
#include "kernels/span.hpp"

namespace ctxbroker::kernels {

/// One row of a reduction of elements in `Format`.
template <class Format>
class ReduceRow {
 public:
  CTXBROKER_PORTABLE ReduceRow(const Operands& operands, std::uint32_t row)
      : operands_(operands),
        input_offset_(row * operands.shape().block_bytes),
        first_output_(row),
        end_output_(scatters() ? row + 1 : operands.shape().outputs) {}

  CTXBROKER_PORTABLE void run(const Thread& thread) const {
    const Shape& shape = operands_.shape();
    const std::uint64_t target = operands_.output(first_output_);
    const std::uint64_t skew = shape.input_skew | (scatters() ? 0U : shape.output_skew) |
                               ((operands_.input(0) + input_offset_) ^ target);
    // Buffers that never reach a vector boundary together are all edge.
    const Span body = skew % kVectorBytes == 0
                          ? aligned_body(target, shape.block_bytes, kVectorBytes)
                          : Span{0, 0};
    for_each_inside(body, kVectorBytes, thread,
                    [this](std::uint64_t at) { reduce<kVectorBytes / sizeof(Bits)>(at); });
    for_each_outside(body, shape.block_bytes, sizeof(Bits), thread,
                     [this](std::uint64_t at) { reduce<1>(at); });
  }

 private:
  using Bits = typename Format::Bits;
  using Value = typename Format::Value;

  /// How many inputs a thread loads before it waits for the first.
  static constexpr std::uint32_t kLoadsInFlight = 4;

  [[nodiscard]] CTXBROKER_PORTABLE bool scatters() const {
    return operands_.shape().pattern == Pattern::kReduceScatter;
  }

  /// Reads `kLanes` elements of every input before it writes any, which makes it safe in place.
  template <std::size_t kLanes>
  CTXBROKER_PORTABLE void reduce(std::uint64_t at) const {
    std::array<Value, kLanes> totals = fold_inputs<kLanes>(at);
    if (operands_.shape().fold == Fold::kAvg) {
      CTXBROKER_UNROLL
      for (std::size_t lane = 0; lane < kLanes; ++lane) {
        totals[lane] = average(totals[lane], at + lane * sizeof(Bits));
      }
    }
    std::array<Bits, kLanes> result;
    CTXBROKER_UNROLL
    for (std::size_t lane = 0; lane < kLanes; ++lane) result[lane] = Format::narrow(totals[lane]);
    CTXBROKER_NO_UNROLL
    for (std::uint32_t j = first_output_; j < end_output_; ++j) {
      store(operands_.output(j) + at, result);
    }
  }

  /// The average of the elements at `at`, whose sum is `total`. If that is not finite, they are
  /// summed again at a scale where finite elements cannot overflow.
  [[nodiscard]] CTXBROKER_PORTABLE Value average(Value total, std::uint64_t at) const {
    const std::uint32_t inputs = operands_.shape().inputs;
    Value scale = 1;
    if constexpr (Format::kSumCanBeInfinite) {
      if (Format::is_nan(total * 0)) {
        scale = 2 * kMaxRanks;
        total = Format::kZero;
        CTXBROKER_NO_UNROLL
        for (std::uint32_t i = 0; i < inputs; ++i) {
          const Value next = Format::widen(load<Bits>(operands_.input(i) + input_offset_ + at));
          total += next * (Value{1} / (2 * kMaxRanks));
        }
      }
    }
    return Format::divide(total, inputs) * scale;
  }

  template <std::size_t kLanes>
  [[nodiscard]] CTXBROKER_PORTABLE std::array<Value, kLanes> fold_inputs(std::uint64_t at) const {
    switch (operands_.shape().fold) {
      case Fold::kProd:
        return accumulate<kLanes, Fold::kProd>(at, 1);
      case Fold::kMax:
        return accumulate<kLanes, Fold::kMax>(at, Format::kMaxIdentity);
      case Fold::kMin:
        return accumulate<kLanes, Fold::kMin>(at, Format::kMinIdentity);
      case Fold::kScaledSum:
        return accumulate<kLanes, Fold::kScaledSum>(at, Format::kZero);
      default:
        return accumulate<kLanes, Fold::kSum>(at, Format::kZero);
    }
  }

  template <std::size_t kLanes, Fold kFold>
  [[nodiscard]] CTXBROKER_PORTABLE std::array<Value, kLanes> accumulate(std::uint64_t at,
                                                                        Value identity) const {
    using Pack = std::array<Bits, kLanes>;
    const std::uint32_t inputs = operands_.shape().inputs;
    std::array<Value, kLanes> totals;
    CTXBROKER_UNROLL
    for (Value& total : totals) total = identity;

    CTXBROKER_NO_UNROLL
    for (std::uint32_t first = 0; first < inputs; first += kLoadsInFlight) {
      std::array<Raw<sizeof(Pack)>, kLoadsInFlight> loaded{};
      CTXBROKER_UNROLL
      for (std::uint32_t k = 0; k < kLoadsInFlight; ++k) {
        if (first + k >= inputs) continue;
        loaded[k] = load<Raw<sizeof(Pack)>>(operands_.input(first + k) + input_offset_ + at);
      }
      CTXBROKER_UNROLL
      for (std::uint32_t k = 0; k < kLoadsInFlight; ++k) {
        if (first + k >= inputs) continue;
        const auto pack = std::bit_cast<Pack>(loaded[k]);
        const Value scale =
            kFold == Fold::kScaledSum ? Format::widen(operands_.scale<Bits>(first + k)) : 1;
        CTXBROKER_UNROLL
        for (std::size_t lane = 0; lane < kLanes; ++lane) {
          totals[lane] = combine<kFold>(totals[lane], Format::widen(pack[lane]), scale);
        }
      }
    }
    return totals;
  }

  template <Fold kFold>
  CTXBROKER_PORTABLE static Value combine(Value total, Value next, Value scale) {
    if (kFold == Fold::kProd) return Format::multiply(total, next);
    if (kFold == Fold::kMax) return Format::max(total, next);
    if (kFold == Fold::kMin) return Format::min(total, next);
    return Format::add(total, kFold == Fold::kScaledSum ? Format::multiply(next, scale) : next);
  }

  Operands operands_;
  std::uint64_t input_offset_;
  std::uint32_t first_output_;
  std::uint32_t end_output_;
};

}  // namespace ctxbroker::kernels
