// The one list from which the GPU's entry points, the host's and the plans' names are made.
#pragma once

#include <cstdint>

#include "kernels/box_copy.hpp"
#include "kernels/copy.hpp"
#include "kernels/fill.hpp"
#include "kernels/formats.hpp"
#include "kernels/parameters.hpp"
#include "kernels/portable.hpp"
#include "kernels/reduce.hpp"

/// ROW(its Element, its name in kernel names, its format)
#define CTXBROKER_ELEMENTS(ROW)                \
  ROW(kInt8, int8, Integer<std::int8_t>)       \
  ROW(kUint8, uint8, Integer<std::uint8_t>)    \
  ROW(kInt32, int32, Integer<std::int32_t>)    \
  ROW(kUint32, uint32, Integer<std::uint32_t>) \
  ROW(kInt64, int64, Integer<std::int64_t>)    \
  ROW(kUint64, uint64, Integer<std::uint64_t>) \
  ROW(kFloat16, float16, Float16)              \
  ROW(kFloat32, float32, Float<float>)         \
  ROW(kFloat64, float64, Float<double>)        \
  ROW(kBfloat16, bfloat16, Bfloat16)           \
  ROW(kFloat8E4M3, float8e4m3, Float8E4M3)     \
  ROW(kFloat8E5M2, float8e5m2, Float8E5M2)

/// Expands to CTXBROKER_KERNEL(name, parameter block, body) for every kernel. Define that first.
#define CTXBROKER_KERNELS                                     \
  CTXBROKER_KERNEL(ctxbroker_fill, FillParameters, run_fill)  \
  CTXBROKER_KERNEL(ctxbroker_box_copy, BoxCopy, run_box_copy) \
  CTXBROKER_BOTH_SIZES(ctxbroker_copy, CopyRow)               \
  CTXBROKER_ELEMENTS(CTXBROKER_REDUCTIONS)

#define CTXBROKER_REDUCTIONS(element, name, Format) \
  CTXBROKER_BOTH_SIZES(ctxbroker_reduce_##name, ReduceRow<Format>)

#define CTXBROKER_BOTH_SIZES(name, Row)                          \
  CTXBROKER_KERNEL(name##_small, SmallParameters, run_rows<Row>) \
  CTXBROKER_KERNEL(name##_large, LargeParameters, run_rows<Row>)

namespace ctxbroker::kernels {

inline constexpr unsigned kThreadsPerBlock = 256;

/// Runs this thread's share of a collective.
template <class Row>
CTXBROKER_PORTABLE void run_rows(const Operands& operands, const Thread& thread) {
  CTXBROKER_NO_UNROLL
  for (std::uint32_t row = thread.row; row < operands.shape().rows; row += thread.row_stride) {
    Row(operands, row).run(thread);
  }
}

}  // namespace ctxbroker::kernels
