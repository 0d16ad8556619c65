// How a Failure becomes an ncclResult_t.
#pragma once

#include <nccl.h>

#include <string_view>

#include "clientlib/core/base/common.hpp"

namespace ctxbroker::nccl {

using ipc::Code;
using ipc::Failure;

/// The code of the exception being handled. Its text goes to ncclGetLastError() and, unless it was
/// the last one too, to standard error.
[[nodiscard]] ncclResult_t report_current() noexcept;

/// Says that the call is not supported.
[[nodiscard]] ncclResult_t refuse(const char* symbol) noexcept;

/// Runs the body of an entry point, which returns nothing or a result.
template <class Body>
[[nodiscard]] ncclResult_t guarded(const Body& body) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return ncclSuccess;
    } else {
      return body();
    }
  } catch (const std::exception&) {
    return report_current();
  }
}

/// `*pointer`. Throws kInvalidValue, naming the argument, if it is null.
template <class T>
[[nodiscard]] T& required(T* pointer, std::string_view name) {
  if (pointer == nullptr) throw Failure(Code::kInvalidValue, "the argument '", name, "' is null");
  return *pointer;
}

/// Throws kInvalidValue unless NCCL's `initializer` macro has set the struct that starts so.
void check_initialized(unsigned magic, std::string_view initializer);

}  // namespace ctxbroker::nccl
