// The commands that a client writes to its ring. Each is a struct, followed by a tail of bytes
// where its comment says so.
//
// A command with a `Reply` is a call: the client waits, and a failure fails only that call. Any
// other command is posted, and its failure ends the session.
#pragma once

#include <array>
#include <cstdint>

#include "ipc/bytes.hpp"
#include "ipc/token.hpp"

namespace ctxbroker::ipc {

using Address = std::uint64_t;
/// Minted by the client, never reused, and meaningless outside its session.
using Id = std::uint64_t;
/// An index into Control::streams. Positions go on counting when a slot is reused.
using Slot = std::uint32_t;
/// The reply of a call that has nothing to say.
struct Done {};

/// For each kind of object that a session holds.
inline constexpr std::size_t kMaxObjects = 1 << 20;
/// A client waits before it has more unfinished commands on one stream.
inline constexpr std::uint64_t kStreamWindow = 1024;
/// The most data that travels in one record.
inline constexpr std::size_t kMaxInlineBytes = 64 << 10;

// Streams. Each command with a field named `stream` takes that stream's next position.

struct StreamOpen {
  Slot slot;
  std::int32_t priority;
};
struct StreamClose {
  Slot stream;
};
/// Asks the broker to publish this position as soon as it completes.
struct Watch {
  std::uint64_t position;
  Slot slot;
};
/// Publishes what has completed by now. Fails with the cause if `position` is stalled.
struct Poll {
  std::uint64_t position;
  Slot slot;
  using Reply = Done;
};

// Events. One exists from its first use.

struct EventRecord {
  Id event;
  Slot stream;
  std::uint32_t timing;
};
struct EventWait {
  Id event;
  Slot stream;
};
struct EventElapsed {
  Id start, end;
  using Reply = float;
};
struct EventDestroy {
  Id event;
};

// Memory.

/// Gives the broker addresses to place allocations in. May fail with kAddressTaken.
struct RangeAdd {
  Address address;
  std::uint64_t size;
  using Reply = Done;
};
/// Where the broker put some memory.
struct Placement {
  Address address;
  std::uint64_t size;
  /// If not 0, nothing happened: add a range of this size or more, and ask again.
  std::uint64_t range_needed;
};
struct Allocate {
  std::uint64_t size;
  std::uint32_t exportable;
  using Reply = Placement;
};
/// For pinned memory too. Takes effect when all the work queued so far has finished.
struct Free {
  Address address;
};
/// A memfd comes first, on the socket. May fail with kAddressTaken.
struct PinnedMap {
  Address address;
  std::uint64_t size;
  using Reply = Done;
};
struct Export {
  Address address;
  using Reply = Token;
};
struct Import {
  Token token;
  using Reply = Placement;
};
using CudaHandle = std::array<std::byte, 64>;
struct ExportToCuda {
  Address address;
  using Reply = CudaHandle;
};
struct ImportFromCuda {
  CudaHandle handle;
  using Reply = Placement;
};
struct MemoryQuery {
  struct Reply {
    std::uint64_t free, total, session, broker, sessions;
    std::uint64_t retiring;  ///< Not 0 if freed memory still waits for this session's work.
  };
};

// Work. Each address is device or pinned memory.

struct Copy {
  Address to, from;
  std::uint64_t size;
  Slot stream;
};
/// Tail: the data.
struct Write {
  Address to;
  Slot stream;
};
struct Fill {
  Address to;
  std::uint64_t count, value;
  std::uint32_t width;
  Slot stream;
};
struct LaunchShape {
  std::array<std::uint32_t, 3> grid, block;
  std::uint32_t shared_bytes;
};
/// Tail: the packed parameters.
struct Launch {
  Id function;
  LaunchShape shape;
  Slot stream;
};

// Modules.

/// Tail: the part of an image that starts at `offset`. Offset 0 starts a new image.
struct ImagePart {
  std::uint64_t offset;
};
/// Loads the image that was just sent.
struct ModuleLoad {
  Id module;
  using Reply = Done;
};
/// Takes effect when all the work queued so far has finished.
struct ModuleUnload {
  Id module;
};
struct Parameter {
  std::uint16_t offset, size;
};
[[nodiscard]] inline std::size_t packed_size(std::span<const Parameter> parameters) {
  return parameters.empty() ? 0 : parameters.back().offset + std::size_t{parameters.back().size};
}
struct FunctionLimits {
  std::uint32_t max_block_threads, static_shared_bytes;
};
/// Tail: the name. The reply's tail: a Parameter for each.
struct FunctionGet {
  Id module, function;
  using Reply = FunctionLimits;
};
/// Tail: the name.
struct GlobalGet {
  Id module;
  using Reply = Placement;
};

// Tensor queues. Control::news grows when a full or empty queue is worth another try.

inline constexpr std::size_t kMaxQueueCapacity = 65536;
inline constexpr std::size_t kMaxQueueName = 255;

/// Describes a tensor within its buffer. The broker passes it on unread.
using Label = std::array<std::uint64_t, 20>;
/// Tail: the name.
struct QueueOpen {
  Id queue;
  std::uint64_t capacity;
  using Reply = Done;
};
struct QueueClose {
  Id queue;
};
/// Adds the allocation at `address` (none if 0), which is ready at the mark of `event`.
struct QueuePush {
  Id queue, event;
  Address address;
  Label label;
  struct Reply {
    std::uint32_t accepted;
  };
};
/// Maps the oldest entry, and gives its mark to `event`.
struct QueuePop {
  Id queue, event;
  struct Reply {
    Placement placement;
    Label label;
    std::uint32_t found;
  };
};

// Communicators. Control::news grows when one is complete or has failed.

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

#define CTXBROKER_COMMANDS(ROW) \
  ROW(StreamOpen)               \
  ROW(StreamClose)              \
  ROW(Watch)                    \
  ROW(Poll)                     \
  ROW(EventRecord)              \
  ROW(EventWait)                \
  ROW(EventElapsed)             \
  ROW(EventDestroy)             \
  ROW(RangeAdd)                 \
  ROW(Allocate)                 \
  ROW(Free)                     \
  ROW(PinnedMap)                \
  ROW(Export)                   \
  ROW(Import)                   \
  ROW(ExportToCuda)             \
  ROW(ImportFromCuda)           \
  ROW(MemoryQuery)              \
  ROW(Copy)                     \
  ROW(Write)                    \
  ROW(Fill)                     \
  ROW(Launch)                   \
  ROW(ImagePart)                \
  ROW(ModuleLoad)               \
  ROW(ModuleUnload)             \
  ROW(FunctionGet)              \
  ROW(GlobalGet)                \
  ROW(QueueOpen)                \
  ROW(QueueClose)               \
  ROW(QueuePush)                \
  ROW(QueuePop)                 \
  ROW(CommJoin)                 \
  ROW(CommStatus)               \
  ROW(CommLeave)                \
  ROW(CommPost)

#define CTXBROKER_OPCODE(Name) k##Name,
enum class Opcode : std::uint32_t { CTXBROKER_COMMANDS(CTXBROKER_OPCODE) };
#undef CTXBROKER_OPCODE

#define CTXBROKER_OPCODE_OF(Name) \
  constexpr Opcode opcode_of(const Name&) { return Opcode::k##Name; }
CTXBROKER_COMMANDS(CTXBROKER_OPCODE_OF)
#undef CTXBROKER_OPCODE_OF

template <class Command>
concept Call = requires {
  typename Command::Reply;
};

}  // namespace ctxbroker::ipc
