#include "tests/clientlib/api/reference.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

namespace ctxbroker::test {
namespace {

/// A type that C++ has. `Value` is what arithmetic is done in.
template <class T>
struct Native {
  using Stored = T;
  using Value = T;
  static T load(T stored) { return stored; }
  static T store(T value) { return value; }
};

/// The finite values of a float with 8 or 16 bits.
template <class Bits, int MantissaBits>
struct SmallFloat {
  using Stored = Bits;
  using Value = float;
  static constexpr int kSign = 1 << (8 * sizeof(Bits) - 1);
  static constexpr int kOne = 1 << MantissaBits;
  static constexpr int kBias = kSign / kOne / 2 - 1;

  static float load(Bits bits) {
    const int exponent = (bits & ~kSign) / kOne;
    const int mantissa = bits % kOne + (exponent == 0 ? 0 : kOne);
    const float size =
        std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - kBias - MantissaBits);
    return (bits & kSign) == 0 ? size : -size;
  }

  static Bits store(float value) {
    const int exponent = value == 0 ? 1 : std::max(std::ilogb(value) + kBias, 1);
    // Rounds to nearest even. A mantissa that rounds up to the next power carries by itself.
    const auto mantissa =
        static_cast<int>(std::lrint(std::ldexp(std::fabs(value), kBias + MantissaBits - exponent)));
    return static_cast<Bits>((std::signbit(value) ? kSign : 0) + (exponent - 1) * kOne + mantissa);
  }
};

template <class Body>
std::vector<std::byte> with_format(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kInt8:
      return body(Native<std::int8_t>());
    case DType::kUint8:
      return body(Native<std::uint8_t>());
    case DType::kInt32:
      return body(Native<std::int32_t>());
    case DType::kUint32:
      return body(Native<std::uint32_t>());
    case DType::kInt64:
      return body(Native<std::int64_t>());
    case DType::kUint64:
      return body(Native<std::uint64_t>());
    case DType::kFloat16:
      return body(SmallFloat<std::uint16_t, 10>());
    case DType::kFloat32:
      return body(Native<float>());
    case DType::kFloat64:
      return body(Native<double>());
    case DType::kBfloat16:
      return body(SmallFloat<std::uint16_t, 7>());
    case DType::kFloat8E4M3:
      return body(SmallFloat<std::uint8_t, 3>());
    case DType::kFloat8E5M2:
      return body(SmallFloat<std::uint8_t, 2>());
  }
  throw std::invalid_argument("no such dtype");
}

template <class T>
T combine(ReduceOp op, T a, T b) {
  // Integers wrap, which C++ promises for unsigned ones only.
  using Wide = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  if (op == ReduceOp::kMax) return std::max(a, b);
  if (op == ReduceOp::kMin) return std::min(a, b);
  if (op == ReduceOp::kProd) return static_cast<T>(static_cast<Wide>(a) * static_cast<Wide>(b));
  return static_cast<T>(static_cast<Wide>(a) + static_cast<Wide>(b));
}

template <class T>
T random_value(ReduceOp op, std::mt19937_64& random) {
  if constexpr (std::is_floating_point_v<T>) {
    const T size = std::uniform_real_distribution<T>(0.25, 1.75)(random);
    return random() % 2 == 0 ? size : -size;
  } else if (op == ReduceOp::kAvg) {
    return static_cast<T>(random() % 31 - (std::is_signed_v<T> ? 15 : 0));
  } else {
    return static_cast<T>(random());
  }
}

}  // namespace

std::vector<std::byte> random_elements(DType dtype, ReduceOp op, std::size_t count,
                                       std::mt19937_64& random) {
  return with_format(dtype, [&]<class Format>(Format) {
    std::vector<std::byte> bytes(count * sizeof(typename Format::Stored));
    for (std::size_t i = 0; i < count; ++i) {
      const auto stored = Format::store(random_value<typename Format::Value>(op, random));
      std::memcpy(&bytes[i * sizeof stored], &stored, sizeof stored);
    }
    return bytes;
  });
}

std::vector<std::byte> reduced(DType dtype, ReduceOp op,
                               const std::vector<std::vector<std::byte>>& inputs) {
  return with_format(dtype, [&]<class Format>(Format) {
    using Value = typename Format::Value;
    typename Format::Stored stored{};
    std::vector<std::byte> bytes(inputs.front().size());
    for (std::size_t at = 0; at < bytes.size(); at += sizeof stored) {
      Value result{};
      for (std::size_t rank = 0; rank < inputs.size(); ++rank) {
        std::memcpy(&stored, &inputs[rank][at], sizeof stored);
        result = rank == 0 ? Format::load(stored) : combine(op, result, Format::load(stored));
      }
      if (op == ReduceOp::kAvg) result /= static_cast<Value>(inputs.size());
      stored = Format::store(result);
      std::memcpy(&bytes[at], &stored, sizeof stored);
    }
    return bytes;
  });
}

}  // namespace ctxbroker::test
