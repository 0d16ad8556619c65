#pragma once

#include <cstdint>

#include "util/hash.hpp"

namespace ctxbroker::train {

/// Random numbers that are looked up by index, so that a rank draws its share of a batch without
/// drawing the rest. It is SplitMix64, which gives the same numbers with every C++ library.
class Random {
 public:
  /// Each use has a sequence of its own.
  enum class Use : std::uint64_t { kParameters, kBatches, kSample };

  Random(std::uint64_t seed, Use use)
      : start_(util::mix(util::mix(seed) + static_cast<std::uint64_t>(use))) {}

  [[nodiscard]] std::uint64_t bits(std::uint64_t index) const {
    return util::split_mix(start_, index);
  }
  /// In [0, 1).
  [[nodiscard]] float uniform(std::uint64_t index) const {
    return static_cast<float>(bits(index) >> 40) * 0x1p-24F;
  }

 private:
  std::uint64_t start_;
};

}  // namespace ctxbroker::train
