#include "tests/fuzz/fuzz.hpp"

#include <clocale>
#include <cstdlib>
#include <cwchar>
#include <iostream>

namespace ctxbroker::fuzz {

void expect(bool holds, std::string_view claim) {
  if (holds) return;
  std::cout << "This does not hold: " << claim << std::endl;
  std::abort();
}

// The C library decodes, so that ipc::printable() is not judged by a copy of itself.
bool is_plain_text(std::string_view text) {
  static const locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  expect(utf8 != nullptr, "the C.UTF-8 locale exists");
  const locale_t before = uselocale(utf8);
  while (!text.empty()) {
    std::mbstate_t state{};
    wchar_t point = 0;
    const std::size_t length = std::mbrtowc(&point, text.data(), text.size(), &state);
    if (length > 4 || point < 0x20 || (point >= 0x7f && point < 0xa0) || point > 0x10ffff) break;
    const bool moves_text = point == 0x61c || (point >= 0x200e && point <= 0x200f) ||
                            (point >= 0x2028 && point <= 0x202e) ||
                            (point >= 0x2066 && point <= 0x2069);
    if (moves_text) break;
    text.remove_prefix(length);
  }
  uselocale(before);
  return text.empty();
}

}  // namespace ctxbroker::fuzz
