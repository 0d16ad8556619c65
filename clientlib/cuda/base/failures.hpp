#pragma once

#include "clientlib/cuda/base/common.hpp"

namespace ctxbroker::cuda {

[[nodiscard]] CUresult result_for(Code code) noexcept;

/// The code for the exception being handled. Prints it too if a code alone would leave the user
/// guessing, or if $CTXBROKER_DEBUG is 1.
[[nodiscard]] CUresult report_failure(const char* call) noexcept;

}  // namespace ctxbroker::cuda
