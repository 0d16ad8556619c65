// The driver refuses a copy or a fill that reaches from one pinned range into the next.
#pragma once

#include <functional>
#include <vector>

#include "broker/driver/driver.hpp"

namespace ctxbroker::broker {

/// How many of the `size` bytes at an address come before the next edge. All, if there is none.
using BytesBeforeEdge = std::function<std::uint64_t(Address address, std::uint64_t size)>;

// Parts that do the same work together, and of which none crosses an edge. The work must not be
// empty, and edges must be multiples of 8.

[[nodiscard]] std::vector<ipc::Box> split_at_edges(const ipc::Box& box,
                                                   const BytesBeforeEdge& before_edge);
[[nodiscard]] std::vector<ipc::Fill> split_at_edges(const ipc::Fill& fill,
                                                    const BytesBeforeEdge& before_edge);

}  // namespace ctxbroker::broker
