// The driver's private tables, which NVIDIA's runtime and libraries call.
#pragma once

#include "clientlib/cuda/base/common.hpp"

namespace ctxbroker::cuda {

// Runtimes before 12.0 are refused. They are known by how they find the driver's functions: none
// uses cuGetProcAddress_v2, and from 11.3 on they use cuGetProcAddress.

/// Says that cuGetProcAddress_v2 has been called.
void note_cuda_12_caller();
/// The cuGetExportTable that cuGetProcAddress gives.
CUresult export_table_for_cuda_11(const void** table, const CUuuid* id);

}  // namespace ctxbroker::cuda
