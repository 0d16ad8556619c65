#pragma once

#include <cstdint>

namespace ctxbroker::train {

/// Random numbers that are looked up by index, so that a rank draws its share of a batch without
/// drawing the rest. It is SplitMix64, which gives the same numbers with every C++ library.
class Random {
 public:
  /// Each use has a sequence of its own.
  enum class Use : std::uint64_t { kParameters, kBatches, kSample };

  Random(std::uint64_t seed, Use use) : start_(mix(mix(seed) + static_cast<std::uint64_t>(use))) {}

  [[nodiscard]] std::uint64_t bits(std::uint64_t index) const {
    return mix(start_ + (index + 1) * 0x9e3779b97f4a7c15);
  }
  /// In [0, 1).
  [[nodiscard]] float uniform(std::uint64_t index) const {
    return static_cast<float>(bits(index) >> 40) * 0x1p-24F;
  }

 private:
  static std::uint64_t mix(std::uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  }

  std::uint64_t start_;
};

}  // namespace ctxbroker::train
