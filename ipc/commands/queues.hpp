// Tensor queues. Control::news grows when a full or empty queue is worth another try.
#pragma once

#include "ipc/commands/memory.hpp"

namespace ctxbroker::ipc {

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

// clang-format off
#define CTXBROKER_QUEUES_COMMANDS(ROW) \
  ROW(QueueOpen) \
  ROW(QueueClose) \
  ROW(QueuePush) \
  ROW(QueuePop)
// clang-format on

}  // namespace ctxbroker::ipc
