#pragma once

#include <memory>

#include "broker/driver/cuda/output/redirection.hpp"
#include "broker/driver/driver.hpp"

namespace ctxbroker::broker::cuda {

/// As Driver::load(). Its functions are cuda::Functions. With `handlers`, they print and assert
/// through those, if the image is a cubin that can be rewritten.
[[nodiscard]] std::unique_ptr<DriverModule> load_module(
    const ModuleSource& source, JitLog& log, const std::optional<OutputHandlers>& handlers = {});

}  // namespace ctxbroker::broker::cuda
