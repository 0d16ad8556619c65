// The parameter blocks that a plan packs and a kernel reads.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/collective.hpp"
#include "kernels/portable.hpp"

namespace ctxbroker::kernels {

struct Shape {
  std::uint64_t block_bytes;
  std::uint32_t inputs;
  std::uint32_t outputs;
  std::uint32_t rows;
  /// The address bits, below kVectorBytes, in which the inputs differ among themselves.
  std::uint8_t input_skew;
  std::uint8_t output_skew;
  Pattern pattern;
  Fold fold;
};

inline constexpr std::uint32_t kFlagsPerWord = 64;

/// `words` holds the inputs' addresses, then the outputs'. For kScaledSum the scales follow, then
/// one flag per input, set where its scale is an address.
template <std::size_t kWords>
struct CollectiveParameters {
  Shape shape;
  std::array<std::uint64_t, kWords> words;
};

/// A launch copies its whole block, so worlds of up to 32 ranks (21 with scales) get a small one.
using SmallParameters = CollectiveParameters<64>;
/// Past the 4 KiB that drivers before CUDA 12.1 allow.
using LargeParameters = CollectiveParameters<3 * kMaxRanks + kMaxRanks / kFlagsPerWord>;

static_assert(sizeof(Shape) == 24 && sizeof(SmallParameters) == 536 &&
              sizeof(LargeParameters) == 6200);

/// A view of a parameter block of either size.
class Operands {
 public:
  template <std::size_t kWords>
  CTXBROKER_PORTABLE explicit Operands(const CollectiveParameters<kWords>& parameters)
      : shape_(parameters.shape), words_(parameters.words.data()) {}

  [[nodiscard]] CTXBROKER_PORTABLE const Shape& shape() const { return shape_; }
  [[nodiscard]] CTXBROKER_PORTABLE std::uint64_t input(std::uint32_t i) const { return words_[i]; }
  [[nodiscard]] CTXBROKER_PORTABLE std::uint64_t output(std::uint32_t j) const {
    return words_[shape_.inputs + j];
  }

  /// The scale of input `i`, read from memory if it was given by address.
  template <class Bits>
  [[nodiscard]] CTXBROKER_PORTABLE Bits scale(std::uint32_t i) const {
    const std::uint32_t scales = shape_.inputs + shape_.outputs;
    const std::uint64_t word = words_[scales + i];
    const std::uint64_t flags = words_[scales + shape_.inputs + i / kFlagsPerWord];
    return ((flags >> (i % kFlagsPerWord)) & 1) != 0 ? load<Bits>(word) : static_cast<Bits>(word);
  }

 private:
  Shape shape_;
  const std::uint64_t* words_;
};

struct FillParameters {
  std::uint64_t address;
  std::uint64_t bytes;
  std::uint64_t word;  ///< What every aligned 8 bytes of the range will hold.
};

/// What a body takes in place of its parameter block.
template <std::size_t kWords>
CTXBROKER_PORTABLE Operands view_of(const CollectiveParameters<kWords>& parameters) {
  return Operands(parameters);
}
CTXBROKER_PORTABLE FillParameters view_of(const FillParameters& parameters) { return parameters; }
CTXBROKER_PORTABLE BoxCopy view_of(const BoxCopy& parameters) { return parameters; }

}  // namespace ctxbroker::kernels
