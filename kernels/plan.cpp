// Chooses the kernel and the grid for a piece of work, and packs its parameters.
#include <algorithm>
#include <span>
#include <stdexcept>

#include "kernels/catalog.hpp"
#include "kernels/collective.hpp"

namespace ctxbroker::kernels {
namespace {

/// Many short blocks balance the load, and give other clients' kernels a turn between them.
constexpr std::uint64_t kBlocksPerMultiprocessor = 64;
constexpr std::uint32_t kMaxBlocksY = 65535;

struct ElementTraits {
  std::size_t bytes;
  const char* reduce_kernel;
};

ElementTraits traits_of(Element element) {
  switch (element) {
#define CTXBROKER_CASE(enumerator, name, Format) \
  case Element::enumerator:                      \
    return {sizeof(Format::Bits), "ctxbroker_reduce_" #name};
    CTXBROKER_ELEMENTS(CTXBROKER_CASE)
#undef CTXBROKER_CASE
  }
  throw std::invalid_argument("unknown element type");
}

bool reduces(Pattern pattern) {
  return pattern == Pattern::kReduce || pattern == Pattern::kReduceScatter;
}

/// The fold of a lone input is a copy, unless it scales.
Pattern simplest_pattern(const Collective& collective) {
  if (!reduces(collective.pattern) || collective.inputs.size() > 1 ||
      collective.fold == Fold::kScaledSum) {
    return collective.pattern;
  }
  return collective.pattern == Pattern::kReduce ? Pattern::kGather : Pattern::kAllToAll;
}

std::uint32_t rows_of(const Shape& shape) {
  switch (shape.pattern) {
    case Pattern::kReduce:
      return 1;
    case Pattern::kReduceScatter:
      return shape.outputs;
    case Pattern::kGather:
      return shape.inputs;
    case Pattern::kAllToAll:
      return shape.inputs * shape.outputs;
  }
  throw std::invalid_argument("unknown pattern");
}

std::uint8_t skew_of(std::span<const std::uint64_t> addresses) {
  std::uint64_t skew = 0;
  for (const std::uint64_t address : addresses) skew |= address ^ addresses.front();
  return static_cast<std::uint8_t>(skew % kVectorBytes);
}

/// Laid out as CollectiveParameters describes.
std::vector<std::uint64_t> words_of(const Collective& collective) {
  const std::vector<Input>& inputs = collective.inputs;
  std::vector<std::uint64_t> words;
  words.reserve(3 * inputs.size() + collective.outputs.size());
  for (const Input& input : inputs) words.push_back(input.address);
  words.insert(words.end(), collective.outputs.begin(), collective.outputs.end());
  if (!reduces(collective.pattern) || collective.fold != Fold::kScaledSum) return words;

  for (const Input& input : inputs) words.push_back(input.scale);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (i % kFlagsPerWord == 0) words.push_back(0);
    if (inputs[i].scale_is_address) words.back() |= std::uint64_t{1} << (i % kFlagsPerWord);
  }
  return words;
}

template <class Parameters>
std::vector<std::byte> bytes_of(const Parameters& parameters) {
  const auto bytes = std::as_bytes(std::span(&parameters, 1));
  return {bytes.begin(), bytes.end()};
}

template <class Parameters>
std::vector<std::byte> pack(const Shape& shape, std::span<const std::uint64_t> words) {
  Parameters parameters{shape, {}};
  std::ranges::copy(words, parameters.words.begin());
  return bytes_of(parameters);
}

/// A grid that covers `rows` of `row_bytes` in one pass, or else is large enough to fill the GPU.
GpuLaunch grid_for(std::uint32_t rows, std::uint64_t row_bytes, std::uint64_t bytes_per_thread,
                   unsigned multiprocessors) {
  const std::uint64_t bytes_per_block = bytes_per_thread * kThreadsPerBlock;
  const std::uint64_t wanted = (row_bytes + bytes_per_block - 1) / bytes_per_block;
  const std::uint64_t allowed = multiprocessors * kBlocksPerMultiprocessor / rows;
  return {.blocks_x = static_cast<unsigned>(std::max<std::uint64_t>(std::min(wanted, allowed), 1)),
          .blocks_y = std::min(rows, kMaxBlocksY),
          .threads = kThreadsPerBlock};
}

}  // namespace

GpuLaunch plan_for_gpu(const Collective& collective, unsigned multiprocessors) {
  for (const std::size_t ranks : {collective.inputs.size(), collective.outputs.size()}) {
    if (ranks == 0 || ranks > kMaxRanks) {
      throw std::invalid_argument("a collective takes 1 to 256 inputs and outputs");
    }
  }
  const ElementTraits element = traits_of(collective.element);
  const std::vector<std::uint64_t> words = words_of(collective);
  Shape shape{.block_bytes = collective.count * element.bytes,
              .inputs = static_cast<std::uint32_t>(collective.inputs.size()),
              .outputs = static_cast<std::uint32_t>(collective.outputs.size()),
              .input_skew = skew_of(std::span(words).first(collective.inputs.size())),
              .output_skew = skew_of(collective.outputs),
              .pattern = simplest_pattern(collective),
              .fold = collective.fold};
  shape.rows = rows_of(shape);

  const bool copies = !reduces(shape.pattern);
  const std::uint64_t bytes_per_thread = kVectorBytes * (copies ? CopyRow::kLoadsInFlight : 1);
  GpuLaunch launch = grid_for(shape.rows, shape.block_bytes, bytes_per_thread, multiprocessors);
  launch.kernel = copies ? "ctxbroker_copy" : element.reduce_kernel;
  if (words.size() <= std::tuple_size_v<decltype(SmallParameters::words)>) {
    launch.kernel += "_small";
    launch.parameters = pack<SmallParameters>(shape, words);
  } else {
    launch.kernel += "_large";
    launch.parameters = pack<LargeParameters>(shape, words);
  }
  return launch;
}

GpuLaunch plan_for_gpu(const Fill& fill, unsigned multiprocessors) {
  if (!std::has_single_bit(fill.width) || fill.width > sizeof fill.value) {
    throw std::invalid_argument("a fill is 1, 2, 4 or 8 bytes wide");
  }
  FillParameters parameters{.address = fill.address, .bytes = fill.count * fill.width, .word = 0};
  const std::uint64_t value = fill.value & (~std::uint64_t{0} >> (64 - 8 * fill.width));
  for (std::uint32_t shift = 0; shift < 64; shift += 8 * fill.width) {
    parameters.word |= value << shift;
  }
  // One store per thread would finish faster than the GPU can start blocks.
  GpuLaunch launch = grid_for(1, parameters.bytes, 4 * kVectorBytes, multiprocessors);
  launch.kernel = "ctxbroker_fill";
  launch.parameters = bytes_of(parameters);
  return launch;
}

GpuLaunch plan_for_gpu(const BoxCopy& box, unsigned multiprocessors) {
  const auto rows =
      static_cast<std::uint32_t>(std::min<std::uint64_t>(box.height * box.depth, kMaxBlocksY));
  GpuLaunch launch = grid_for(rows, box.width, kVectorBytes, multiprocessors);
  launch.kernel = "ctxbroker_box_copy";
  launch.parameters = bytes_of(box);
  return launch;
}

}  // namespace ctxbroker::kernels
