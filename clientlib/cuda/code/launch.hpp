// From the arguments of a launch to work.
#pragma once

#include "clientlib/cuda/context/module.hpp"
#include "clientlib/cuda/context/work.hpp"

namespace ctxbroker::cuda {

/// Puts the attribute in the shape, unless it is only a hint.
void apply_attribute(ipc::LaunchShape& shape, CUlaunchAttributeID id,
                     const CUlaunchAttributeValue& value);
[[nodiscard]] ipc::LaunchShape shape_of(const CUlaunchConfig& config);

/// Checks the sizes, and copies the arguments.
[[nodiscard]] KernelWork kernel_work(const FunctionRef& function, const ipc::LaunchShape& shape,
                                     void** arguments, void** extra);

}  // namespace ctxbroker::cuda
