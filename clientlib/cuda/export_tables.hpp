// The driver's private tables, which NVIDIA's runtime and libraries call.
#pragma once

#include "clientlib/cuda/common.hpp"

namespace ctxbroker::cuda {

/// The handle that NVIDIA's driver has for the device's primary context. Creates no context.
[[nodiscard]] CUcontext nvidia_primary_handle(CUdevice real);

}  // namespace ctxbroker::cuda
