#pragma once

#include <string>
#include <string_view>

namespace ctxbroker::loader {

/// Records the audit library's absolute path. Call it before the program can change its folder.
void locate_own_files();

/// The path of `relative` in lib/ctxbroker/.
[[nodiscard]] std::string own_file(std::string_view relative);

}  // namespace ctxbroker::loader
