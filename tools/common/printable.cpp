#include "tools/common/printable.hpp"

#include <array>
#include <cstddef>

namespace ctxbroker::tools {
namespace {

bool steers_terminal(char32_t code) {
  const bool control = code < 0x20 || (code >= 0x7f && code < 0xa0);
  const bool reorders = code == 0x61c || code == 0x200e || code == 0x200f ||
                        (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return control || reorders;
}

/// The bytes in the first character of `text`, or 0 if it is malformed or not safe to print.
std::size_t safe_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return steers_terminal(lead) ? 0 : 1;
  if (lead < 0xc0 || lead >= 0xf8) return 0;

  std::size_t length = 2;
  if (lead >= 0xe0) length = lead >= 0xf0 ? 4 : 3;
  if (text.size() < length) return 0;
  char32_t code = lead & (0x7fU >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if ((byte & 0xc0) != 0x80) return 0;
    code = code << 6 | (byte & 0x3f);
  }

  constexpr std::array<char32_t, 5> kLowestOfLength{0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  const bool valid = code >= kLowestOfLength.at(length) && code <= 0x10ffff && !surrogate;
  return valid && !steers_terminal(code) ? length : 0;
}

}  // namespace

std::string printable(std::string_view bytes, Newlines newlines) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  while (!bytes.empty()) {
    const auto byte = static_cast<unsigned char>(bytes.front());
    const std::size_t length = byte == '\n' && newlines == Newlines::kKeep ? 1 : safe_length(bytes);
    if (length == 0) {
      text += {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
      bytes.remove_prefix(1);
    } else {
      text += bytes.substr(0, length);
      bytes.remove_prefix(length);
    }
  }
  return text;
}

}  // namespace ctxbroker::tools
