#pragma once

#include <cstdlib>
#include <string_view>

namespace ctxbroker::core {

/// An environment variable, or `fallback` if it is unset or empty.
[[nodiscard]] inline std::string_view setting(const char* variable,
                                              std::string_view fallback = "") {
  const char* const value = std::getenv(variable);
  return value != nullptr && *value != '\0' ? value : fallback;
}

}  // namespace ctxbroker::core
