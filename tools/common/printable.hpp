#pragma once

#include <string>
#include <string_view>

namespace ctxbroker::tools {

enum class Newlines { kEscape, kKeep };

/// Turns any bytes into valid UTF-8 that cannot steer a terminal. Malformed sequences, control
/// characters and the marks that reorder text become \xNN, one for each byte.
[[nodiscard]] std::string printable(std::string_view bytes, Newlines newlines = Newlines::kEscape);

}  // namespace ctxbroker::tools
