// Where the dynamic loader looks for a library.
#pragma once

#include <link.h>

#include <string>
#include <string_view>
#include <vector>

#include "ipc/nvidia/loader_cache.hpp"

namespace ctxbroker::loader {

using ipc::cached_libraries;

/// Every library of this machine's kind that `requester` could get by asking for `name`: those in
/// the folders that the loader searches, in its order, and then those in its cache.
[[nodiscard]] std::vector<std::string> find_libraries(link_map& requester, std::string_view name);

/// `path`, with the folder of `requester` in place of a leading $ORIGIN.
[[nodiscard]] std::string expand_origin(const link_map& requester, std::string_view path);

}  // namespace ctxbroker::loader
