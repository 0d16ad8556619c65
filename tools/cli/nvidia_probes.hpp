// Questions for NVIDIA's libraries. A child asks them, so the caller loads none, and outlives one
// that crashes or hangs.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace ctxbroker::cli {

struct DriverFacts {
  int cuda_version = 0;           ///< 13000 for CUDA 13.0.
  std::vector<std::string> gpus;  ///< The UUIDs of the real GPUs that are visible, in CUDA's order.
};

/// Throws std::runtime_error, with the reason, if there is no GPU.
[[nodiscard]] DriverFacts probe_driver();

struct NcclFacts {
  std::string path;
  int version = 0;  ///< 22803 for 2.28.3.
};

/// NVIDIA's NCCL, where a broker would look: at $CTXBROKER_NCCL alone, or else beside the PyTorch
/// of python3 and then among the system's libraries.
[[nodiscard]] std::optional<NcclFacts> probe_nccl();

}  // namespace ctxbroker::cli
