#pragma once

#include "ipc/protocol.hpp"

namespace ctxbroker::broker::cuda {

/// Encodes a tensor map. That needs a context, which clients lack.
[[nodiscard]] ipc::TensorMap encode_tensor_map(const ipc::TensorMapEncode& given);

}  // namespace ctxbroker::broker::cuda
