// The calls to NVIDIA's driver that need no context.
#pragma once

#include <string>
#include <vector>

namespace ctxbroker::core {

/// The UUIDs of the visible GPUs, in CUDA's order. Throws kNoDevice.
[[nodiscard]] const std::vector<std::string>& visible_gpus();

}  // namespace ctxbroker::core
