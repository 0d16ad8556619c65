// Copies, fills and launches. Each address is device or pinned memory.
#pragma once

#include "ipc/commands/modules.hpp"

namespace ctxbroker::ipc {

struct Copy {
  Address to, from;
  std::uint64_t size;
  Slot stream;
};

/// One end of a Box: the bytes from row to row, and the rows from layer to layer.
struct Pitched {
  Address address;
  std::uint64_t pitch, rows;

  [[nodiscard]] Address row(std::uint64_t y, std::uint64_t z) const {
    return address + (z * rows + y) * pitch;
  }
};
struct Box {
  Pitched to, from;
  std::uint64_t width, height, depth;  ///< The width is in bytes.
};
inline constexpr std::uint64_t kMaxPitch = 0x7fffffff;
/// The bytes from the first of `end` to its last. Throws kInvalidValue if rows or layers overlap.
[[nodiscard]] std::uint64_t extent_bytes(const Box& box, const Pitched& end);
/// For addresses of this process.
void copy_on_host(const Box& box);

struct CopyBox {
  Box box;
  Slot stream;
};
/// Tail: the data.
struct Write {
  Address to;
  Slot stream;
};
/// `count` values of `width` bytes in each row. Several rows need a width of 4 or less.
struct Fill {
  Address to;
  std::uint64_t count, value;
  std::uint32_t width;
  Slot stream;
  std::uint64_t rows = 1, pitch = 0;
};
/// The bytes from the fill's first to its last. Throws kInvalidValue if it makes no sense.
[[nodiscard]] std::uint64_t extent_bytes(const Fill& fill);

/// Tail: the packed parameters.
struct Launch {
  Id function;
  LaunchShape shape;
  Slot stream;
};

// clang-format off
#define CTXBROKER_WORK_COMMANDS(ROW) \
  ROW(Copy) \
  ROW(CopyBox) \
  ROW(Write) \
  ROW(Fill) \
  ROW(Launch)
// clang-format on

}  // namespace ctxbroker::ipc
