#pragma once

#include <array>
#include <bit>

#include "broker/context/drain_policy.hpp"
#include "util/hash.hpp"

namespace ctxbroker::broker {

/// Commands of one kind are expected to run about equally long.
struct WorkKind {
  enum class Family { kLaunch, kGraph, kCopy, kFill, kCollective, kWait };

  WorkKind() = default;
  /// `size` is in any unit. Sizes that are within a factor of 2 may count as one.
  explicit WorkKind(Family family, std::uint64_t id = 0, std::uint64_t size = 0,
                    std::uint32_t kernel_count = 0)
      : key(static_cast<std::uint16_t>(util::combine(
            id, std::uint64_t{8} * std::bit_width(size) + static_cast<std::uint64_t>(family)))),
        kernels(kernel_count) {}

  std::uint16_t key = 0;
  std::uint32_t kernels = 0;  ///< How many of a client's kernels one such command runs.
};

/// How long each kind of a session's work has lately run. Kinds that collide share an estimate,
/// which then costs time but nothing else.
class WorkEstimates {
 public:
  /// For work that has never run. Two of these fill a stream's window.
  static constexpr Duration kUnknown = kQuickWork;

  WorkEstimates() { estimates_.fill(kUnknown); }

  [[nodiscard]] Duration of(std::uint16_t key) const { return estimates_[key % estimates_.size()]; }

  void note_at_least(std::uint16_t key, Duration took) { at(key) = std::max(at(key), took); }
  /// One short run says little of the next, which may have other arguments. So below kUnknown, an
  /// estimate falls by only a quarter at a time.
  void note_at_most(std::uint16_t key, Duration took) {
    const Duration floor =
        std::max<Duration>(std::min(at(key), kUnknown) * 3 / 4, std::chrono::microseconds(1));
    at(key) = std::min(at(key), std::max(took, floor));
  }

 private:
  [[nodiscard]] Duration& at(std::uint16_t key) { return estimates_[key % estimates_.size()]; }

  std::array<Duration, 4096> estimates_;
};

}  // namespace ctxbroker::broker
