#pragma once

#include <memory>
#include <string>

#include "broker/driver/driver.hpp"

namespace ctxbroker::broker::cuda {

/// The UUID for an index, a UUID or a prefix of one. Makes no context. Throws kNoDevice.
[[nodiscard]] std::string find_gpu(const std::string& name);

/// Makes the context, which lasts until the process exits, and binds the calling thread.
[[nodiscard]] std::unique_ptr<Driver> open_driver(const std::string& uuid);

}  // namespace ctxbroker::broker::cuda
