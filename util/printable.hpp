#pragma once

#include <string>
#include <string_view>

namespace ctxbroker::util {

enum class Newlines { kEscape, kKeep };

/// Turns any bytes into valid UTF-8 that cannot steer a terminal. Malformed sequences, control
/// characters and the marks that reorder text become \xNN, one for each byte. Once the result has
/// `limit` bytes, "..." stands for the rest.
[[nodiscard]] std::string printable(std::string_view bytes, Newlines newlines = Newlines::kEscape,
                                    std::size_t limit = std::string::npos);

}  // namespace ctxbroker::util
