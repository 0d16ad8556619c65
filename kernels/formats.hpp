// How each element type is stored, and the arithmetic in which it accumulates.
//
// A format has `Bits` (an element in memory), `Value` (an accumulator), widen() and narrow()
// between the two, and the operations and identities that the folds use.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "kernels/portable.hpp"

namespace ctxbroker::kernels {

template <class Int>
struct Integer {
  using Bits = std::make_unsigned_t<Int>;
  using Value = decltype(Int{} + std::int32_t{});
  using Wrapping = std::make_unsigned_t<Value>;

  static constexpr bool kSumCanBeInfinite = false;
  static constexpr Value kZero = 0;
  static constexpr Value kMaxIdentity = Value{std::numeric_limits<Int>::min()};
  static constexpr Value kMinIdentity = Value{std::numeric_limits<Int>::max()};

  CTXBROKER_PORTABLE static Value widen(Bits bits) { return static_cast<Int>(bits); }
  CTXBROKER_PORTABLE static Bits narrow(Value value) { return static_cast<Bits>(value); }

  CTXBROKER_PORTABLE static Value add(Value a, Value b) {
    return static_cast<Value>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
  }
  CTXBROKER_PORTABLE static Value multiply(Value a, Value b) {
    return static_cast<Value>(static_cast<Wrapping>(a) * static_cast<Wrapping>(b));
  }
  CTXBROKER_PORTABLE static Value max(Value a, Value b) { return b > a ? b : a; }
  CTXBROKER_PORTABLE static Value min(Value a, Value b) { return b < a ? b : a; }
  CTXBROKER_PORTABLE static Value divide(Value sum, std::uint32_t count) {
    return widen(narrow(sum)) / static_cast<Value>(count);
  }
};

/// float or double.
template <class Real>
struct Float {
  using Bits = std::conditional_t<sizeof(Real) == 4, std::uint32_t, std::uint64_t>;
  using Value = Real;

  /// Whether the sum of kMaxRanks finite elements can pass the largest Value.
  static constexpr bool kSumCanBeInfinite = true;
  static constexpr Value kZero = -Value{0};  // +0 would turn a sum of -0s into +0.
  static constexpr Value kMaxIdentity = std::numeric_limits<Real>::quiet_NaN();
  static constexpr Value kMinIdentity = kMaxIdentity;

  CTXBROKER_PORTABLE static bool is_nan(Value value) { return __builtin_isnan(value) != 0; }

  CTXBROKER_PORTABLE static Value widen(Bits bits) { return std::bit_cast<Value>(bits); }
  /// Processors disagree on the payload of a NaN, so there is only one.
  CTXBROKER_PORTABLE static Bits narrow(Value value) {
    return is_nan(value) ? ~Bits{0} >> 1 : std::bit_cast<Bits>(value);
  }

  CTXBROKER_PORTABLE static Value add(Value a, Value b) { return a + b; }
  CTXBROKER_PORTABLE static Value multiply(Value a, Value b) { return a * b; }
  // These are the GPU's fmax and fmin, which NCCL uses. The host's leave the sign of a zero open.
  // Equal values differ at most in that sign, so merging their bits picks the right one.
  CTXBROKER_PORTABLE static Value max(Value a, Value b) {
    const Value of_equals = std::bit_cast<Value>(std::bit_cast<Bits>(a) & std::bit_cast<Bits>(b));
    const Value of_others = b > a || is_nan(a) ? b : a;
    return a == b ? of_equals : of_others;
  }
  CTXBROKER_PORTABLE static Value min(Value a, Value b) {
    const Value of_equals = std::bit_cast<Value>(std::bit_cast<Bits>(a) | std::bit_cast<Bits>(b));
    const Value of_others = b < a || is_nan(a) ? b : a;
    return a == b ? of_equals : of_others;
  }
  CTXBROKER_PORTABLE static Value divide(Value sum, std::uint32_t count) {
    return sum / static_cast<Value>(count);
  }
};

inline constexpr std::uint32_t kFloatMantissa = 23;
inline constexpr std::uint32_t kFloatBias = 127;
inline constexpr std::uint32_t kFloatSign = 0x8000'0000;

/// Rounds to nearest, ties to even, into a float of `kExponent` and `kMantissa` bits. A magnitude
/// past the code `kCeiling` becomes that code: infinity, or the largest number to saturate.
template <class Bits, std::uint32_t kExponent, std::uint32_t kMantissa, std::uint32_t kCeiling>
CTXBROKER_PORTABLE Bits round_float(float value) {
  constexpr std::uint32_t kSign = 1U << (kExponent + kMantissa);
  constexpr std::uint32_t kDropped = kFloatMantissa - kMantissa;
  constexpr std::uint32_t kRebias = (kFloatBias + 1 - (1U << (kExponent - 1))) << kFloatMantissa;
  constexpr std::uint32_t kSmallestNormal = kRebias + (1U << kFloatMantissa);

  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & ~kFloatSign;
  const std::uint32_t odd = (magnitude >> kDropped) & 1;
  std::uint32_t code = (magnitude - kRebias + (1U << (kDropped - 1)) - 1 + odd) >> kDropped;
  if (kRebias != 0 && magnitude < kSmallestNormal) {
    // The last place of this power of two is one subnormal step, so the addition rounds for us.
    constexpr std::uint32_t kAnchor = kSmallestNormal + (kDropped << kFloatMantissa);
    const float sum = std::bit_cast<float>(magnitude) + std::bit_cast<float>(kAnchor);
    code = std::bit_cast<std::uint32_t>(sum) - kAnchor;
  }
  code = (code < kCeiling ? code : kCeiling) | ((bits & kFloatSign) != 0 ? kSign : 0);
  return static_cast<Bits>(Float<float>::is_nan(value) ? kSign - 1 : code);
}

struct Float16 : Float<float> {
  using Bits = std::uint16_t;

  static constexpr bool kSumCanBeInfinite = false;

  CTXBROKER_PORTABLE static float widen(Bits bits) {
#ifdef __CUDACC__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const std::uint32_t magnitude = bits & 0x7fffU;
    const std::uint32_t rebias = magnitude >= 0x7c00 ? 0xff - 0x1f : kFloatBias - 15;
    const float value = magnitude < 0x0400
                            ? static_cast<float>(magnitude) * 0x1p-24F
                            : std::bit_cast<float>((magnitude << 13) + (rebias << kFloatMantissa));
    return std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) | (bits & 0x8000U) << 16);
#endif
  }
  CTXBROKER_PORTABLE static Bits narrow(float value) {
    return round_float<Bits, 5, 10, 0x7c00>(value);
  }
};

struct Bfloat16 : Float<float> {
  using Bits = std::uint16_t;

  CTXBROKER_PORTABLE static float widen(Bits bits) {
    return std::bit_cast<float>(std::uint32_t{bits} << 16);
  }
  CTXBROKER_PORTABLE static Bits narrow(float value) {
    return round_float<Bits, 8, 7, 0x7f80>(value);
  }
};

/// Has no infinity: only the last code of each sign is a NaN.
struct Float8E4M3 : Float<float> {
  using Bits = std::uint8_t;

  static constexpr bool kSumCanBeInfinite = false;

  CTXBROKER_PORTABLE static float widen(Bits bits) {
    // Laid over a float16, whose exponent is biased by 8 more.
    const std::uint32_t magnitude = bits & 0x7fU;
    const std::uint32_t half = magnitude == 0x7f ? 0x7fff : (bits & 0x80U) << 8 | magnitude << 7;
    return Float16::widen(static_cast<Float16::Bits>(half)) * 0x1p8F;
  }
  CTXBROKER_PORTABLE static Bits narrow(float value) {
    return round_float<Bits, 4, 3, 0x7e>(value);
  }
};

/// The high byte of a float16.
struct Float8E5M2 : Float<float> {
  using Bits = std::uint8_t;

  static constexpr bool kSumCanBeInfinite = false;

  CTXBROKER_PORTABLE static float widen(Bits bits) {
    return Float16::widen(static_cast<Float16::Bits>(bits << 8));
  }
  CTXBROKER_PORTABLE static Bits narrow(float value) {
    return round_float<Bits, 5, 2, 0x7b>(value);
  }
};

}  // namespace ctxbroker::kernels
