// The calls to NVIDIA's driver that need no context.
#pragma once

#include <string>
#include <vector>

namespace ctxbroker::core {

/// Whether this process gets the drop-in when it asks for libcuda.so.1.
[[nodiscard]] bool has_drop_in();

/// A function of NVIDIA's own libcuda.so.1, or null. Throws kNoDevice if there is no such library.
[[nodiscard]] void* nvidia_symbol(const char* name);

/// The UUIDs of the visible GPUs, in CUDA's order. Throws kNoDevice.
[[nodiscard]] const std::vector<std::string>& visible_gpus();

}  // namespace ctxbroker::core
