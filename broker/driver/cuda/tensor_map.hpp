#pragma once

#include "ipc/protocol.hpp"

namespace ctxbroker::broker::cuda {

/// The driver does this only with a context, so clients cannot.
[[nodiscard]] ipc::TensorMap encode_tensor_map(const ipc::TensorMapEncode& given);

}  // namespace ctxbroker::broker::cuda
