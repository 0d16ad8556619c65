#pragma once

#include <cstddef>
#include <string>

namespace ctxbroker::cli {

/// For names that no other run has, not even one with the same pid in another container.
[[nodiscard]] std::string random_hex(std::size_t digits);

}  // namespace ctxbroker::cli
