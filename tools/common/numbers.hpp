// Numbers as people type and read them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace ctxbroker::tools {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;
inline constexpr std::size_t kGiB = 1024 * kMiB;

/// Reads a decimal number in [lowest, highest], or throws std::invalid_argument naming `option`.
[[nodiscard]] std::uint64_t parse_number(std::string_view option, std::string_view text,
                                         std::uint64_t lowest, std::uint64_t highest);

/// Reads a size such as 4096, 4K or 25MiB, or throws std::invalid_argument naming `option`.
/// K, M and G are powers of 1024, with or without "B" or "iB", in either case.
[[nodiscard]] std::size_t parse_size(std::string_view option, std::string_view text);

/// Such as "25 MiB" or "1001 B": the largest unit that gives a whole number.
[[nodiscard]] std::string format_size(std::size_t bytes);

template <class Number>
[[nodiscard]] constexpr double in_mib(Number bytes) {
  return static_cast<double>(bytes) / static_cast<double>(kMiB);
}

}  // namespace ctxbroker::tools
