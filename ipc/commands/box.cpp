#include "ipc/commands/work.hpp"
#include "ipc/memory/address_space.hpp"

namespace ctxbroker::ipc {

std::uint64_t extent_bytes(const Box& box, const Pitched& end) {
  if (box.width == 0 || box.height == 0 || box.depth == 0) return 0;
  std::uint64_t last_row = 0;
  std::uint64_t bytes = 0;
  if (box.depth > 1 && end.rows < box.height) {
    throw Failure(Code::kInvalidValue, "a layer of ", end.rows, " rows cannot hold ", box.height);
  }
  if ((box.height > 1 || box.depth > 1) && (end.pitch < box.width || end.pitch > kMaxPitch)) {
    throw Failure(Code::kInvalidValue, "a pitch must be from the width, ", box.width, ", to ",
                  kMaxPitch);
  }
  if (__builtin_mul_overflow(box.depth - 1, end.rows, &last_row) ||
      __builtin_add_overflow(last_row, box.height - 1, &last_row) ||
      __builtin_mul_overflow(last_row, end.pitch, &bytes) ||
      __builtin_add_overflow(bytes, box.width, &bytes) || bytes > kMaxRangeBytes) {
    throw Failure(Code::kInvalidValue, "no memory is as large as this copy or fill");
  }
  return bytes;
}

std::uint64_t extent_bytes(const Fill& fill) {
  const std::uint32_t width = fill.width;
  if (width != 1 && width != 2 && width != 4 && (width != 8 || fill.rows > 1)) {
    throw Failure(Code::kInvalidValue, "cannot fill with a value of ", width,
                  " bytes; use 1, 2, 4 or 8");
  }
  if (fill.to % width != 0 || (fill.rows > 1 && fill.pitch % width != 0)) {
    throw Failure(Code::kInvalidValue, "to fill with a value of ", width,
                  " bytes, the address and the pitch must be multiples of ", width);
  }
  const Pitched target{fill.to, fill.pitch, fill.rows};
  return extent_bytes({target, {}, std::min(fill.count, kMaxRangeBytes + 1) * width, fill.rows, 1},
                      target);
}

void copy_on_host(const Box& box) {
  for (std::uint64_t z = 0; z < box.depth; ++z) {
    for (std::uint64_t y = 0; y < box.height; ++y) {
      std::memmove(reinterpret_cast<void*>(box.to.row(y, z)),
                   reinterpret_cast<void*>(box.from.row(y, z)), box.width);
    }
  }
}

}  // namespace ctxbroker::ipc
