// The fused collective: one pass that reads each rank's input once and writes each output once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace ctxbroker::kernels {

inline constexpr std::size_t kMaxRanks = 256;

/// NCCL's numbers.
enum class Element : std::uint8_t {
  kInt8,
  kUint8,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBfloat16,
  kFloat8E4M3,
  kFloat8E5M2,
};

/// NCCL's numbers, then its pre-multiplied sum.
enum class Fold : std::uint8_t { kSum, kProd, kMax, kMin, kAvg, kScaledSum };

/// With n inputs and m outputs, and blocks of `count` elements:
enum class Pattern : std::uint8_t {
  kReduce,         ///< Every output = the fold of all inputs. All-reduce and reduce.
  kReduceScatter,  ///< Output j = the fold of block j of all inputs.
  kGather,         ///< Block i of every output = input i. With one input, a broadcast or a send.
  kAllToAll,       ///< Block i of output j = block j of input i. With one input, a scatter.
};

struct Input {
  std::uint64_t address = 0;
  /// For kScaledSum: the bits of one element, or its device address if `scale_is_address`.
  std::uint64_t scale = 0;
  bool scale_is_address = false;
};

/// Addresses are multiples of the element size. An element may be written to where it was read.
struct Collective {
  Pattern pattern = Pattern::kReduce;
  Element element = Element::kUint8;
  Fold fold = Fold::kSum;
  std::uint64_t count = 0;
  std::vector<Input> inputs;           ///< 1 to kMaxRanks, folded in this order.
  std::vector<std::uint64_t> outputs;  ///< 1 to kMaxRanks.
};

/// Repeats the low `width` (1, 2, 4 or 8) bytes of `value`, `count` times.
struct Fill {
  std::uint64_t address = 0;
  std::uint64_t count = 0;
  std::uint64_t value = 0;
  std::uint32_t width = 1;
};

/// Runs the work on this thread, on addresses of this process. Gives the GPU's bits.
void run_on_host(const Collective& collective);
void run_on_host(const Fill& fill);

/// A launch of a kernel in gpu_image(), on a grid of (blocks_x, blocks_y) blocks.
struct GpuLaunch {
  std::string kernel;
  unsigned blocks_x = 1;
  unsigned blocks_y = 1;
  unsigned threads = 1;
  std::vector<std::byte> parameters;  ///< Packed, for CU_LAUNCH_PARAM_BUFFER_POINTER.
};

/// `count` must not be zero.
[[nodiscard]] GpuLaunch plan_for_gpu(const Collective& collective, unsigned multiprocessors);
[[nodiscard]] GpuLaunch plan_for_gpu(const Fill& fill, unsigned multiprocessors);

/// The fatbin with every kernel that a plan can name.
[[nodiscard]] std::span<const std::byte> gpu_image();

}  // namespace ctxbroker::kernels
