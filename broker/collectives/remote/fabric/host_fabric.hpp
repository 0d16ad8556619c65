#pragma once

#include "broker/collectives/remote/fabric/fabric.hpp"

namespace ctxbroker::broker::remote {

/// The host driver's stand-in for NCCL. Its data travels on the brokers' links. Like the real one,
/// it holds its device queue until the other brokers have issued the same group.
[[nodiscard]] std::unique_ptr<Fabric> open_host_fabric(ByteExchange& exchange,
                                                       const std::string& libraries);

}  // namespace ctxbroker::broker::remote
