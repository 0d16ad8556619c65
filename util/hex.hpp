#pragma once

#include <cstddef>
#include <span>
#include <string>

namespace ctxbroker::util {

/// Two lower-case digits for each byte.
[[nodiscard]] std::string to_hex(std::span<const std::byte> bytes);

}  // namespace ctxbroker::util
