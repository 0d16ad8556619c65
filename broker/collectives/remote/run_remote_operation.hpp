// One operation whose ranks are on several brokers, as local kernels and calls to the fabric.
#pragma once

#include <vector>

#include "broker/collectives/remote/fabric/fabric.hpp"
#include "broker/collectives/remote/rendezvous_client.hpp"
#include "broker/collectives/remote/scratch.hpp"

namespace ctxbroker::broker::remote {

/// Why no set of brokers can run this operation among `size` ranks, or null.
[[nodiscard]] const char* obstacle_between_brokers(const ipc::Operation& operation,
                                                   std::size_t size);

/// Runs this broker's `participants` after their arrivals, and waits until they have finished.
/// After an exception, work may still be running: abort the fabric, and drain().
void run_remote_operation(const std::vector<Participant>& participants,
                          const RankLocations& locations, Scratch& scratch, Fabric& fabric,
                          const std::shared_ptr<ByteExchange>& exchange);

/// Waits until the scratch's work has finished, or the device has faulted.
void drain(Scratch& scratch) noexcept;

}  // namespace ctxbroker::broker::remote
