// What the fuzz targets and their two drivers share.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "ipc/base/bytes.hpp"

namespace ctxbroker::fuzz {

using ipc::Bytes;
using ipc::Failure;
using Blob = std::vector<std::byte>;

struct Target {
  std::string_view name;
  /// Takes any bytes. A finding ends the process.
  void (*run)(Bytes input);
  /// Inputs that reach deep, and those that once were findings.
  std::vector<Blob> (*seeds)();
  int quick_runs;  ///< How many mutations the test suite tries.
};

extern const Target kRing, kSocket, kLinks, kImages, kImageReader, kHandles;
inline constexpr std::array kTargets{&kRing, &kSocket, &kLinks, &kImages, &kImageReader, &kHandles};

/// Aborts unless the claim holds.
void expect(bool holds, std::string_view claim);

/// Whether it is valid UTF-8 with no control character.
[[nodiscard]] bool is_plain_text(std::string_view text);

/// Runs `call`, and returns whether it got through without an `Error`.
template <class Error = Failure, class Call>
bool succeeds(const Call& call) {
  try {
    call();
    return true;
  } catch (const Error&) {
    return false;
  }
}

/// Reads an input. Past its end come zeros.
class Reader {
 public:
  explicit Reader(Bytes bytes) : rest_(bytes) {}

  [[nodiscard]] bool empty() const { return rest_.empty(); }
  [[nodiscard]] Bytes rest() { return at_most(rest_.size()); }

  template <class T>
  [[nodiscard]] T take() {
    std::array<std::byte, sizeof(T)> padded{};
    std::ranges::copy(at_most(sizeof(T)), padded.begin());
    Bytes bytes = padded;
    return ipc::take<T>(bytes);
  }
  /// One byte, as a number or an enumerator below `count`.
  template <class T>
  [[nodiscard]] T below(T count) {
    return static_cast<T>(take<std::uint8_t>() % static_cast<unsigned>(count));
  }
  /// Some bytes, after their length.
  [[nodiscard]] Bytes piece() { return at_most(take<std::uint16_t>()); }

 private:
  Bytes at_most(std::size_t size) { return ipc::take_bytes(rest_, std::min(size, rest_.size())); }

  Bytes rest_;
};

/// The bytes of the parts, one after another. A part is a Blob, text or a plain value.
template <class... Parts>
[[nodiscard]] Blob join(const Parts&... parts) {
  Blob all;
  [[maybe_unused]] const auto add = [&]<class Part>(const Part& part) {
    if constexpr (std::is_same_v<Part, Blob>) {
      ipc::append(all, part);
    } else if constexpr (std::is_convertible_v<Part, std::string_view>) {
      ipc::append(all, ipc::text_bytes(part));
    } else {
      ipc::append(all, ipc::bytes_of(part));
    }
  };
  (add(parts), ...);
  return all;
}

/// As join(), after its length.
template <class... Parts>
[[nodiscard]] Blob piece(const Parts&... parts) {
  const Blob all = join(parts...);
  return join(static_cast<std::uint16_t>(all.size()), all);
}

/// What Reader::below() reads.
template <class T>
[[nodiscard]] constexpr std::uint8_t choice(T value) {
  return static_cast<std::uint8_t>(value);
}

}  // namespace ctxbroker::fuzz
