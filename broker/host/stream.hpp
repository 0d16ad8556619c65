#pragma once

#include <memory>

#include "broker/driver.hpp"
#include "broker/host/queues.hpp"

namespace ctxbroker::broker::host {

[[nodiscard]] std::unique_ptr<DriverStream> make_stream(Queue& queue);

}  // namespace ctxbroker::broker::host
