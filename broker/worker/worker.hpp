// The process that holds the context. The supervisor starts it as `ctxbrokerd --worker`.
#pragma once

#include "broker/base/options.hpp"

namespace ctxbroker::broker {

/// Returns the exit status. If it cannot start, it tells the supervisor why.
[[nodiscard]] int run_worker(const Options& options);

}  // namespace ctxbroker::broker
