#pragma once

#include "broker/links/fabric.hpp"

namespace ctxbroker::broker::links {

/// Sets NCCL's variables for a broker of this name. Call it before any thread starts.
void prepare_environment_for_nccl(const std::string& broker_name);

/// A real NCCL communicator on this thread's context. Throws if `wire` is cut meanwhile.
[[nodiscard]] std::unique_ptr<Fabric> open_nccl_fabric(Wire& wire, const std::string& libraries);

}  // namespace ctxbroker::broker::links
