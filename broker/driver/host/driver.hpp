#pragma once

#include <memory>

#include "broker/driver/driver.hpp"

namespace ctxbroker::broker::host {

/// A device made of CPU threads and host memory, with the traits of a GPU that cause bugs: clients
/// cannot read its memory, faults are final, loads wait, and streams share a few bounded queues.
[[nodiscard]] std::unique_ptr<Driver> open_driver();

}  // namespace ctxbroker::broker::host
