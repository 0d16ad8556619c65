#include "clientlib/nccl/errors.hpp"

#include <cstdio>
#include <mutex>

#include "clientlib/cuda/entry/interop.hpp"
#include "clientlib/nccl/api.hpp"

namespace ctxbroker::nccl {
namespace {

using Message = ipc::FixedText<1024>;

std::mutex last_mutex;
Message last_error;

/// Returns whether the text is new.
bool remember(std::string_view text) {
  Message message;
  message.set(text.substr(0, message.characters.size() - 1));
  const std::lock_guard lock(last_mutex);
  return std::exchange(last_error, message).characters != message.characters;
}

ncclResult_t result_for(Code code) {
  switch (code) {
    case Code::kInvalidValue:
    case Code::kInvalidHandle:
      return ncclInvalidArgument;
    case Code::kMismatch:
    case Code::kNotSupported:
    case Code::kLimit:
    case Code::kForked:
    case Code::kVersionMismatch:
      return ncclInvalidUsage;
    case Code::kPeerFailed:
    case Code::kTimeout:
      return ncclRemoteError;
    case Code::kSystem:
    case Code::kNotFound:
    case Code::kBrokerGone:
      return ncclSystemError;
    case Code::kProtocol:
      return ncclInternalError;
    default:
      return ncclUnhandledCudaError;
  }
}

}  // namespace

ncclResult_t report_current() noexcept {
  const Failure failure = Failure::current();
  if (remember(failure.what())) std::fprintf(stderr, "ctxbroker: NCCL: %s\n", failure.what());
  return result_for(failure.code());
}

ncclResult_t refuse(const char* symbol) noexcept {
  return guarded([&] {
    remember(ipc::text("ctxbroker does not support ", symbol));
    cuda::report_refusal(symbol);
    return ncclInvalidUsage;
  });
}

void check_initialized(unsigned magic, std::string_view initializer) {
  if (magic != StructHeader::kMagic) {
    throw Failure(Code::kInvalidValue, "the config was not set to ", initializer);
  }
}

const char* get_last_error(ncclComm_t /*comm*/) {
  thread_local Message copy;
  const std::lock_guard lock(last_mutex);
  copy = last_error;
  return copy.characters.data();
}

const char* get_error_string(ncclResult_t result) {
  constexpr std::array kTexts = {"no error",
                                 "unhandled cuda error",
                                 "unhandled system error",
                                 "internal error",
                                 "invalid argument",
                                 "invalid usage",
                                 "remote process exited or there was a network error",
                                 "NCCL operation in progress",
                                 "timeout"};
  const auto index = static_cast<std::size_t>(result);
  return index < kTexts.size() ? kTexts[index] : "unknown result code";
}

}  // namespace ctxbroker::nccl
