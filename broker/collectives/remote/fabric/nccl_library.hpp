// NVIDIA's NCCL, opened when a communicator first spans brokers.
#pragma once

#include <nccl.h>

#include <string>

// clang-format off
#define CTXBROKER_NCCL_FUNCTIONS(ROW) \
  ROW(ncclAllReduce) \
  ROW(ncclBroadcast) \
  ROW(ncclCommAbort) \
  ROW(ncclCommGetAsyncError) \
  ROW(ncclCommInitRankConfig) \
  ROW(ncclGetErrorString) \
  ROW(ncclGetLastError) \
  ROW(ncclGetUniqueId) \
  ROW(ncclGetVersion) \
  ROW(ncclGroupEnd) \
  ROW(ncclGroupStart) \
  ROW(ncclRecv) \
  ROW(ncclReduce) \
  ROW(ncclSend)
// clang-format on

namespace ctxbroker::broker::remote {

struct NcclLibrary {
#define CTXBROKER_MEMBER(name) \
  decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  CTXBROKER_NCCL_FUNCTIONS(CTXBROKER_MEMBER)
#undef CTXBROKER_MEMBER
};

/// The first of `libraries`, one on each line, that is a real NCCL. The broker's own
/// $CTXBROKER_NCCL comes before the system's. The first success serves every later call. Throws
/// kNotFound.
[[nodiscard]] const NcclLibrary& load_nccl(const std::string& libraries);

}  // namespace ctxbroker::broker::remote
