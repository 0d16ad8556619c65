#include "tools/cli/unique.hpp"

#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace ctxbroker::cli {

std::string random_hex(std::size_t digits) {
  std::string text(digits, '\0');
  if (getentropy(text.data(), text.size()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot get random bytes");
  }
  for (char& digit : text) digit = "0123456789abcdef"[digit & 0xf];
  return text;
}

}  // namespace ctxbroker::cli
