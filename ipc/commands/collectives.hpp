// Communicators. Control::news grows when one is complete or has failed.
#pragma once

#include "ipc/commands/common.hpp"

namespace ctxbroker::ipc {

inline constexpr std::uint32_t kMaxRanks = 256;
inline constexpr std::size_t kMaxGroupOperations = 65536;

struct CommJoin {
  Id comm;
  Token token;
  std::uint32_t rank, size;
  using Reply = Done;
};
/// Fails with this rank's first error. The reply's tail names the missing ranks.
struct CommStatus {
  Id comm;
  struct Reply {
    std::uint32_t complete;
  };
};
/// With `abort`, or after an error, it also fails this rank's operations and frees its streams.
struct CommLeave {
  Id comm;
  std::uint32_t abort;
};
enum class OperationKind : std::uint8_t {
  kAllReduce,
  kBroadcast,
  kReduce,
  kAllGather,
  kReduceScatter,
  kBarrier,
  kSend,
  kReceive,
};
struct Operation {
  Address input, output;
  std::uint64_t count;  ///< The elements in one rank's block.
  std::uint32_t peer;   ///< Or the root.
  OperationKind kind;
  std::uint8_t element, fold;  ///< NCCL's numbers.
};
/// The broker holds operations back until one comes without `more`, then posts them together.
struct CommPost {
  Id comm;
  Operation operation;
  Slot stream;
  std::uint32_t more;
};

#define CTXBROKER_COLLECTIVES_COMMANDS(ROW) \
  ROW(CommJoin) ROW(CommStatus) ROW(CommLeave) ROW(CommPost)

}  // namespace ctxbroker::ipc
