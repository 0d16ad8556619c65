// Work. Each address is device or pinned memory.
#pragma once

#include "ipc/commands/common.hpp"

namespace ctxbroker::ipc {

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

#define CTXBROKER_WORK_COMMANDS(ROW) ROW(Copy) ROW(Write) ROW(Fill) ROW(Launch)

}  // namespace ctxbroker::ipc
