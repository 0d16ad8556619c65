// Reading and writing plain structs as bytes.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "ipc/base/failure.hpp"

namespace ctxbroker::ipc {

using Bytes = std::span<const std::byte>;

template <class T>
[[nodiscard]] Bytes bytes_of(const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  return std::as_bytes(std::span(&value, 1));
}

[[nodiscard]] inline Bytes text_bytes(std::string_view text) {
  return std::as_bytes(std::span(text));
}

[[nodiscard]] inline std::string_view as_text(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline void append(std::vector<std::byte>& to, Bytes bytes) {
  to.insert(to.end(), bytes.begin(), bytes.end());
}

/// Removes `size` bytes from the front of `bytes`. Throws kProtocol if there are too few.
[[nodiscard]] inline Bytes take_bytes(Bytes& bytes, std::size_t size) {
  if (bytes.size() < size) throw Failure(Code::kProtocol, "a message is cut short");
  const Bytes front = bytes.first(size);
  bytes = bytes.subspan(size);
  return front;
}

template <class T>
[[nodiscard]] T take(Bytes& bytes) {
  static_assert(std::is_trivially_copyable_v<T>);
  T value;
  std::memcpy(&value, take_bytes(bytes, sizeof value).data(), sizeof value);
  return value;
}

/// Removes `count` values from the front of `bytes`, or all that are there.
template <class T>
[[nodiscard]] std::vector<T> take_many(Bytes& bytes, std::size_t count = ~std::size_t{0}) {
  std::vector<T> values;
  while (count == ~std::size_t{0} ? !bytes.empty() : values.size() < count)
    values.push_back(take<T>(bytes));
  return values;
}

/// Text of at most N bytes inside a struct. Longer text is cut.
template <std::size_t N>
struct FixedText {
  std::array<char, N> characters{};

  void set(std::string_view text) {
    characters = {};
    text.copy(characters.data(), N);
  }
  [[nodiscard]] bool empty() const { return characters[0] == '\0'; }
  [[nodiscard]] std::string get() const {
    return {characters.begin(), std::ranges::find(characters, '\0')};
  }
};

[[nodiscard]] constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t step) {
  return (value + step - 1) / step * step;
}

}  // namespace ctxbroker::ipc
