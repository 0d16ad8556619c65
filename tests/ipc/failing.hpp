#pragma once

#include <functional>

#include "ipc/base/failure.hpp"

namespace ctxbroker::test {

/// The code of the Failure that `call` throws, or kOk.
inline ipc::Code code_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const ipc::Failure& failure) {
    return failure.code();
  }
  return ipc::Code::kOk;
}

}  // namespace ctxbroker::test
