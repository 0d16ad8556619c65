#pragma once

#include <string>

namespace ctxbroker::core {

/// The libraries that a broker should try when it needs NVIDIA's NCCL for this process, one on each
/// line: $CTXBROKER_NCCL alone, or else those beside the loaded PyTorch and then the system's.
[[nodiscard]] std::string real_nccl_candidates();

}  // namespace ctxbroker::core
