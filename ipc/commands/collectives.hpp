// Communicators. Control::news grows when one is complete or has failed.
#pragma once

#include "ipc/base/endpoint.hpp"
#include "ipc/commands/common.hpp"

namespace ctxbroker::ipc {

/// The ranks of one communicator: on one broker, and on all together.
inline constexpr std::uint32_t kMaxRanks = 256;
inline constexpr std::uint32_t kMaxWorldSize = 16384;
inline constexpr std::size_t kMaxGroupOperations = 65536;

/// The tail lists the real NCCL libraries to try, one on each line.
struct CommJoin {
  Id comm;
  Token token;
  std::uint32_t rank, size;
  Endpoint rendezvous;  ///< Without one, all ranks must come to this broker.
  using Reply = Done;
};
/// Fails with this rank's first error. The reply's tail names the missing ranks.
struct CommStatus {
  Id comm;
  struct Reply {
    std::uint32_t complete;
  };
};
/// Where the broker of `rank` listens, if the communicator spans brokers.
struct CommLocate {
  Id comm;
  std::uint32_t rank;
  using Reply = Endpoint;
};
/// Fails this rank's operations and frees its streams. Its later operations do nothing.
struct CommAbort {
  Id comm;
  using Reply = Done;
};
/// After an error, it aborts first.
struct CommLeave {
  Id comm;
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
  kAllToAll,
  kGather,
  kScatter,
};
/// The fold after NCCL's own: each rank's input is multiplied by that rank's scale.
inline constexpr std::uint8_t kScaledSum = 5;
/// In the place of the fold of an operation that only moves data: it agrees with one of another
/// dtype that has as many bytes.
inline constexpr std::uint8_t kAsBytes = 6;
struct Operation {
  Address input, output;
  std::uint64_t count;  ///< The elements in one rank's block.
  std::uint32_t peer;   ///< Or the root.
  OperationKind kind;
  std::uint8_t element, fold;  ///< NCCL's numbers.
  std::uint8_t scale_is_address;
  std::uint64_t scale;  ///< For kScaledSum: the bits of one element, or its device address.
};
/// The broker holds operations back until one comes without `more`, then posts them together.
struct CommPost {
  Id comm;
  Operation operation;
  Slot stream;
  std::uint32_t more;
};

#define CTXBROKER_COLLECTIVES_COMMANDS(ROW) \
  ROW(CommJoin) ROW(CommStatus) ROW(CommLocate) ROW(CommAbort) ROW(CommLeave) ROW(CommPost)

}  // namespace ctxbroker::ipc
