#pragma once

#include "clientlib/cuda/base/common.hpp"

namespace ctxbroker::cuda {

/// Starts NVIDIA's driver, works out which real and virtual devices this process is to see, and
/// passes those to show_gpus(). Call it once.
[[nodiscard]] CUresult find_gpus();

}  // namespace ctxbroker::cuda
