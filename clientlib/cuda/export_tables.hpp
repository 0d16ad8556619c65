// The driver's private tables, which NVIDIA's runtime and libraries call.
#pragma once

#include "clientlib/cuda/common.hpp"

namespace ctxbroker::cuda {

/// The handle that NVIDIA's driver has for the device's primary context. Creates no context.
[[nodiscard]] CUcontext nvidia_primary_handle(CUdevice real);

// Runtimes before 12.0 are refused. They are known by how they find the driver's functions: none
// uses cuGetProcAddress_v2, and from 11.3 on they use cuGetProcAddress.

/// Says that cuGetProcAddress_v2 has been called.
void note_cuda_12_caller();
/// The cuGetExportTable that cuGetProcAddress gives.
CUresult export_table_for_cuda_11(const void** table, const CUuuid* id);

}  // namespace ctxbroker::cuda
