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
///
/// Integers wrap. Floats narrower than float32 accumulate in float32 and round once, and the
/// float8s then saturate. kMax and kMin skip NaNs and put -0 below +0. kAvg divides the sum by the
/// number of inputs, toward zero for integers; floats are summed at a smaller scale where their sum
/// would overflow. A NaN result has every bit set but the sign.
/// A lone input is copied bit for bit, unless it is scaled.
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

/// Addresses are multiples of the element size. An element may be written to where it was read,
/// and in kAllToAll output i may be input i. No other overlap with an output is allowed.
struct Collective {
  Pattern pattern = Pattern::kReduce;
  Element element = Element::kUint8;
  Fold fold = Fold::kSum;
  std::uint64_t count = 0;
  std::vector<Input> inputs;           ///< 1 to kMaxRanks, folded in this order.
  std::vector<std::uint64_t> outputs;  ///< 1 to kMaxRanks.
};

/// Repeats the low `width` (1, 2, 4 or 8) bytes of `value`, `count` times.
/// `address` is a multiple of `width`.
struct Fill {
  std::uint64_t address = 0;
  std::uint64_t count = 0;
  std::uint64_t value = 0;
  std::uint32_t width = 1;
};

/// Copies `depth` layers of `height` rows of `width` bytes, at any alignment. The ends must not
/// overlap.
struct BoxCopy {
  struct End {
    std::uint64_t address;
    std::uint64_t pitch;  ///< From one row to the next, in bytes.
    std::uint64_t rows;   ///< From one layer to the next.
  };
  End to, from;
  std::uint64_t width, height, depth;
};

/// Runs the work on this thread, on addresses of this process. Gives the GPU's bits.
/// A misaligned address faults, as it does on the GPU.
void run_on_host(const Collective& collective);
void run_on_host(const Fill& fill);
void run_on_host(const BoxCopy& box);

/// A launch of a kernel in gpu_image(), on a grid of (blocks_x, blocks_y) blocks.
/// The grid decides only the speed: every grid gives the same result.
struct GpuLaunch {
  std::string kernel;
  unsigned blocks_x = 1;
  unsigned blocks_y = 1;
  unsigned threads = 1;
  std::vector<std::byte> parameters;  ///< Packed, for CU_LAUNCH_PARAM_BUFFER_POINTER.
};

/// The work must not be empty. These and run_on_host() throw std::invalid_argument for an element,
/// a pattern, a width or a number of ranks that is out of range.
[[nodiscard]] GpuLaunch plan_for_gpu(const Collective& collective, unsigned multiprocessors);
[[nodiscard]] GpuLaunch plan_for_gpu(const Fill& fill, unsigned multiprocessors);
[[nodiscard]] GpuLaunch plan_for_gpu(const BoxCopy& box, unsigned multiprocessors);

/// Runs every thread of `launch` on this one, in turn, on addresses of this process.
/// Throws std::invalid_argument if there is no such kernel, or it takes other parameters.
void emulate_on_host(const GpuLaunch& launch);

/// The fatbin with every kernel that a plan can name.
[[nodiscard]] std::span<const std::byte> gpu_image();

/// Every kernel in gpu_image(), as cuModuleGetFunction knows it.
[[nodiscard]] std::vector<std::string> gpu_kernel_names();

}  // namespace ctxbroker::kernels
