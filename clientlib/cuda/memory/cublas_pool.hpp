// cuBLAS gives each handle a pool, 64 MiB on an H100, which a program that sets its own workspace
// never uses. No call tells the pool's address, so only cuBLAS's own commands can name it.
#pragma once

#include <memory>

#include "clientlib/core/session/session.hpp"

namespace ctxbroker::cuda {

/// If this allocation is cublasCreate's for such a pool: a block that has no memory until it is
/// used, and is freed with the last copy of the result. Otherwise null.
[[nodiscard]] std::shared_ptr<void> defer_cublas_pool(const core::SessionRef& session,
                                                      std::uint64_t size);

}  // namespace ctxbroker::cuda
