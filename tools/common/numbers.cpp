#include "tools/common/numbers.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <limits>
#include <optional>
#include <stdexcept>

namespace ctxbroker::tools {
namespace {

std::optional<std::uint64_t> decimal(std::string_view text) {
  std::uint64_t value = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc() || stop != end) return std::nullopt;
  return value;
}

std::optional<std::size_t> unit_of(std::string suffix) {
  for (char& letter : suffix) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  if (suffix.empty() || suffix == "b") return 1;
  const std::size_t power = std::string_view("kmg").find(suffix.front());
  const std::string rest = suffix.substr(1);
  if (power == std::string_view::npos || !(rest.empty() || rest == "b" || rest == "ib")) {
    return std::nullopt;
  }
  return kKiB << (10 * power);
}

[[noreturn]] void refuse(std::string_view option, const std::string& wanted,
                         std::string_view text) {
  throw std::invalid_argument(std::string(option) + " takes " + wanted + ", not '" +
                              std::string(text) + "'");
}

}  // namespace

std::uint64_t parse_number(std::string_view option, std::string_view text, std::uint64_t lowest,
                           std::uint64_t highest) {
  const auto value = decimal(text);
  if (!value || *value < lowest || *value > highest) {
    refuse(option,
           "a whole number from " + std::to_string(lowest) + " to " + std::to_string(highest),
           text);
  }
  return *value;
}

std::size_t parse_size(std::string_view option, std::string_view text) {
  const std::size_t digits = std::min(text.find_first_not_of("0123456789"), text.size());
  const auto count = decimal(text.substr(0, digits));
  const auto unit = unit_of(std::string(text.substr(digits)));
  if (!count || !unit || *count > std::numeric_limits<std::size_t>::max() / *unit) {
    refuse(option, "a size such as 4096, 4KiB or 25MiB", text);
  }
  return *count * *unit;
}

std::string format_size(std::size_t bytes) {
  if (bytes == 0 || bytes % kKiB != 0) return std::to_string(bytes) + " B";
  if (bytes % kMiB != 0) return std::to_string(bytes / kKiB) + " KiB";
  if (bytes % kGiB != 0) return std::to_string(bytes / kMiB) + " MiB";
  return std::to_string(bytes / kGiB) + " GiB";
}

}  // namespace ctxbroker::tools
