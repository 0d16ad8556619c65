#pragma once

#include <string_view>

namespace ctxbroker::loader {

using RefusingFunction = int (*)();

/// A function that ignores its arguments, has libctxbroker report that the call `name` is not
/// supported, and returns `code`. Any thread may call that function, for the life of the process.
/// After the first thousand names, the report no longer tells them apart.
/// The caller must hold the dynamic loader's lock.
[[nodiscard]] RefusingFunction refusing_function(std::string_view name, int code);

}  // namespace ctxbroker::loader
