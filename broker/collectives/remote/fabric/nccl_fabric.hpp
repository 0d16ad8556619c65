#pragma once

#include "broker/collectives/remote/fabric/fabric.hpp"

namespace ctxbroker::broker::remote {

/// Sets NCCL's variables for a broker of this name. Call it before any thread starts.
void prepare_environment_for_nccl(const std::string& broker_name);

/// A real NCCL communicator on this thread's context. Throws if `exchange` is cut meanwhile.
[[nodiscard]] std::unique_ptr<Fabric> open_nccl_fabric(ByteExchange& exchange,
                                                       const std::string& libraries);

}  // namespace ctxbroker::broker::remote
