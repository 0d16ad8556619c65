#include "tools/cli/unique.hpp"

#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <vector>

#include "util/hex.hpp"

namespace ctxbroker::cli {

std::string random_hex(std::size_t digits) {
  std::vector<std::byte> bytes((digits + 1) / 2);
  if (getentropy(bytes.data(), bytes.size()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot get random bytes");
  }
  return util::to_hex(bytes).substr(0, digits);
}

}  // namespace ctxbroker::cli
