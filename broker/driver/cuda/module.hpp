#pragma once

#include <memory>

#include "broker/driver/driver.hpp"

namespace ctxbroker::broker::cuda {

/// As Driver::load(). Its functions are cuda::Functions.
[[nodiscard]] std::unique_ptr<DriverModule> load_module(const ModuleSource& source, JitLog& log);

}  // namespace ctxbroker::broker::cuda
