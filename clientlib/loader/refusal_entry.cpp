// The part of libctxbroker.so that the audit library's refusing functions call.
#include <exception>
#include <string_view>
#include <tuple>

#include "clientlib/cuda/entry/interop.hpp"
#include "clientlib/nccl/errors.hpp"

/// Says once on standard error that the call `name` is not supported, and has a broker count it.
extern "C" [[gnu::visibility("default")]] void ctxbroker_refusal_entry(const char* name) noexcept
    try {
  if (std::string_view(name).find("nccl") != std::string_view::npos) {
    std::ignore = ctxbroker::nccl::refuse(name);  // For ncclGetLastError() too.
  } else {
    ctxbroker::cuda::report_refusal(name);
  }
} catch (const std::exception&) {
  // The call is refused all the same.
}
