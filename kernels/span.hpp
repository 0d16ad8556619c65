// Cuts a range of bytes into an aligned body and its ragged edges.
#pragma once

#include <cstdint>

#include "kernels/portable.hpp"

namespace ctxbroker::kernels {

/// Offsets from `begin` up to `end`, in bytes.
struct Span {
  std::uint64_t begin;
  std::uint64_t end;
};

/// The whole, aligned units of `unit` bytes among the `bytes` at `address`. May be empty.
CTXBROKER_PORTABLE Span aligned_body(std::uint64_t address, std::uint64_t bytes,
                                     std::uint64_t unit) {
  const std::uint64_t head = (0 - address) % unit;
  if (head >= bytes) return {0, 0};
  return {head, bytes - (bytes - head) % unit};
}

/// Calls `visit(offset)` for this thread's share of the `unit`-byte pieces outside `body`.
template <class Visit>
CTXBROKER_PORTABLE void for_each_outside(Span body, std::uint64_t bytes, std::uint64_t unit,
                                         const Thread& thread, Visit visit) {
  const std::uint64_t gap = body.end - body.begin;
  CTXBROKER_NO_UNROLL
  for (std::uint64_t at = thread.index * unit; at < bytes - gap; at += thread.stride * unit) {
    visit(at < body.begin ? at : at + gap);
  }
}

/// Calls `visit(offset)` for this thread's share of the `unit`-byte pieces of `body`.
template <class Visit>
CTXBROKER_PORTABLE void for_each_inside(Span body, std::uint64_t unit, const Thread& thread,
                                        Visit visit) {
  const std::uint64_t step = thread.stride * unit;
  CTXBROKER_NO_UNROLL
  for (std::uint64_t at = body.begin + thread.index * unit; at < body.end; at += step) visit(at);
}

}  // namespace ctxbroker::kernels
