// Makes, in memory, a shared library that holds symbols and no code.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace ctxbroker::loader {

/// Functions that are in this process already, by the names that a library is to give them.
using Functions = std::map<std::string, int (*)()>;

/// The path of a library called `soname` that exports `functions` and needs the library `needed`.
/// The path works in this process only. Nothing if the process has no descriptor left, or no /proc.
/// Equal libraries share one descriptor, which stays open until exec, for debuggers to read.
/// The caller must hold the dynamic loader's lock.
[[nodiscard]] std::optional<std::string> generate_library(std::string_view soname,
                                                          std::string_view needed,
                                                          const Functions& functions);

}  // namespace ctxbroker::loader
