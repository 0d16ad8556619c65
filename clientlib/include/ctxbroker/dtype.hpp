#pragma once

#include <cstddef>
#include <cstdint>
#include <ctxbroker/export.hpp>
#include <string_view>
#include <type_traits>

namespace ctxbroker {

/// NCCL's element types, with NCCL's numbers.
enum class DType : std::uint8_t {
  kInt8,
  kUint8,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBfloat16,
  kFloat8E4M3,
  kFloat8E5M2,
};

/// The bytes in one element.
[[nodiscard]] CTXBROKER_API std::size_t size_of(DType dtype);

/// "float32", "bfloat16" and so on.
[[nodiscard]] CTXBROKER_API std::string_view name_of(DType dtype);

/// The DType of a built-in arithmetic type.
template <class T>
[[nodiscard]] constexpr DType dtype_of() {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) != 2 && sizeof(T) <= 8, "T has no DType");
  if constexpr (std::is_floating_point_v<T>) {
    return sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;
  } else if constexpr (sizeof(T) == 1) {
    return std::is_signed_v<T> ? DType::kInt8 : DType::kUint8;
  } else if constexpr (sizeof(T) == 4) {
    return std::is_signed_v<T> ? DType::kInt32 : DType::kUint32;
  } else {
    return std::is_signed_v<T> ? DType::kInt64 : DType::kUint64;
  }
}

}  // namespace ctxbroker
