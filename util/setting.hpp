// Reads environment variables. Each result is valid until its variable changes.
#pragma once

#include <cstdlib>
#include <optional>
#include <string_view>

namespace ctxbroker::util {

/// For the few variables, such as CUDA_VISIBLE_DEVICES, where empty differs from unset.
[[nodiscard]] inline std::optional<std::string_view> setting_even_if_empty(const char* variable) {
  const char* const value = std::getenv(variable);
  return value != nullptr ? std::optional<std::string_view>(value) : std::nullopt;
}

/// The variable's value, or `fallback` if the variable is unset or empty.
[[nodiscard]] inline std::string_view setting(const char* variable,
                                              std::string_view fallback = "") {
  const std::string_view value = setting_even_if_empty(variable).value_or("");
  return value.empty() ? fallback : value;
}

}  // namespace ctxbroker::util
