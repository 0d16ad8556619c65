// CUDA does not let a process open its own IPC handles, so each ends with a sign of its maker.
#pragma once

#include "clientlib/core/ipc_handles.hpp"
#include "clientlib/cuda/base/common.hpp"

namespace ctxbroker::cuda {

[[nodiscard]] inline Bytes own_signature() {
  static const ipc::Token signature = ipc::random_token();
  return ipc::bytes_of(signature);
}

[[nodiscard]] inline core::Handle sign(core::Handle handle) {
  std::ranges::copy_backward(own_signature(), handle.end());
  return handle;
}

inline void check_not_own(const core::Handle& handle) {
  require(!std::ranges::equal(Bytes(handle).last(own_signature().size()), own_signature()),
          "a process cannot open its own handle", CUDA_ERROR_INVALID_CONTEXT);
}

}  // namespace ctxbroker::cuda
