// One meeting whose ranks are on several brokers, as local kernels and calls to the fabric.
#pragma once

#include <vector>

#include "broker/links/courier.hpp"
#include "broker/links/enrollment.hpp"
#include "broker/links/fabric.hpp"

namespace ctxbroker::broker::links {

/// Why no set of brokers can run this operation among `size` ranks, or null.
[[nodiscard]] const char* obstacle_to_crossing(const ipc::Operation& operation, std::size_t size);

/// Runs this broker's `parts` after their arrivals, and waits until they have finished. If it
/// throws, work may still be running: abort the fabric, and drain().
void cross(const std::vector<Meeting::Part>& parts, const Placement& placement, Workbench& bench,
           Fabric& fabric, const std::shared_ptr<Wire>& wire);

/// Waits until the bench's work has finished, or the device has faulted.
void drain(Workbench& bench) noexcept;

}  // namespace ctxbroker::broker::links
