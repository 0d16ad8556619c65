#include "util/printable.hpp"

#include <boost/locale/utf.hpp>

#include "util/hex.hpp"

namespace ctxbroker::util {
namespace {

namespace utf = boost::locale::utf;

bool steers_terminal(utf::code_point code) {
  const bool control = code < 0x20 || (code >= 0x7f && code < 0xa0);
  const bool reorders = code == 0x61c || code == 0x200e || code == 0x200f ||
                        (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return control || reorders;
}

/// The bytes in the first character of `text`, or 0 if it is malformed or not safe to print.
std::size_t safe_length(std::string_view text) {
  const char* next = text.data();
  const utf::code_point code = utf::utf_traits<char>::decode(next, next + text.size());
  const bool safe = code != utf::illegal && code != utf::incomplete && !steers_terminal(code);
  return safe ? static_cast<std::size_t>(next - text.data()) : 0;
}

}  // namespace

std::string printable(std::string_view bytes, Newlines newlines, std::size_t limit) {
  std::string text;
  while (!bytes.empty() && text.size() < limit) {
    const bool kept = bytes.front() == '\n' && newlines == Newlines::kKeep;
    const std::size_t length = kept ? 1 : safe_length(bytes);
    if (length == 0) {
      text += "\\x" + to_hex(std::as_bytes(std::span(bytes).first(1)));
      bytes.remove_prefix(1);
    } else {
      text += bytes.substr(0, length);
      bytes.remove_prefix(length);
    }
  }
  return bytes.empty() ? text : text + "...";
}

}  // namespace ctxbroker::util
