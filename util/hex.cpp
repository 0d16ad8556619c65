#include "util/hex.hpp"

#include <boost/algorithm/hex.hpp>

namespace ctxbroker::util {

std::string to_hex(std::span<const std::byte> bytes) {
  return boost::algorithm::hex_lower(
      std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
}

}  // namespace ctxbroker::util
