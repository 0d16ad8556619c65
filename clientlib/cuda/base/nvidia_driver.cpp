#include "clientlib/cuda/base/nvidia_driver.hpp"

namespace ctxbroker::cuda {

CUcontext nvidia_primary_handle(CUdevice real) {
  using Get = CUresult (*)(CUcontext*, CUdevice);
  const void* table = nullptr;
  CUcontext handle = nullptr;
  if (CTXBROKER_NVIDIA(cuGetExportTable)(&table, &kRuntimeTable) != kOk ||
      static_cast<const Get*>(table)[2](&handle, real) != kOk || handle == nullptr) {
    throw Failure(Code::kBrokerGone,
                  "this NVIDIA driver does not name its primary context; update ctxbroker");
  }
  return handle;
}

}  // namespace ctxbroker::cuda
