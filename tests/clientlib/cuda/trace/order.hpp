// CUDA's ordering rules, as vector clocks. A sequence that asks here before each access has no
// race, yet adds no synchronization where the rules already give the order.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

namespace ctxbroker::test {

class Order {
 public:
  static constexpr std::size_t kMaxStreams = 16;
  static constexpr std::size_t kLegacy = 0;

  /// How many operations of each stream are known to come first.
  using Clock = std::array<unsigned, kMaxStreams>;
  /// One operation. The default precedes everything.
  struct Point {
    std::size_t stream = kLegacy;
    unsigned count = 0;
  };

  /// A blocking stream and the legacy stream wait for each other.
  void set_blocking(std::size_t stream, bool blocking) { blocking_.at(stream) = blocking; }

  Point enqueue(std::size_t stream) {
    clocks_[stream] = next(stream);
    return {stream, ++clocks_[stream][stream]};
  }
  [[nodiscard]] Clock record(std::size_t stream) {
    enqueue(stream);
    return clocks_[stream];
  }
  void wait(std::size_t stream, const Clock& event) { join(clocks_[stream], event); }

  void synchronize(const Clock& event) { join(host_, event); }
  void synchronize(std::size_t stream) {
    join(host_, stream == kLegacy ? next(stream) : clocks_[stream]);
  }
  void synchronize_all() {
    for (const Clock& clock : clocks_) join(host_, clock);
  }

  /// Whether the next operation of `stream` starts after `point` has finished.
  [[nodiscard]] bool precedes(Point point, std::size_t stream) const {
    return next(stream)[point.stream] >= point.count;
  }
  /// Whether the host knows that `point` has finished.
  [[nodiscard]] bool finished(Point point) const { return host_[point.stream] >= point.count; }

 private:
  static void join(Clock& into, const Clock& other) {
    for (std::size_t i = 0; i < kMaxStreams; ++i) into[i] = std::max(into[i], other[i]);
  }

  [[nodiscard]] Clock next(std::size_t stream) const {
    Clock clock = clocks_[stream];
    join(clock, host_);
    if (blocking_[stream]) join(clock, clocks_[kLegacy]);
    for (std::size_t other = 0; stream == kLegacy && other < kMaxStreams; ++other) {
      if (blocking_[other]) join(clock, clocks_[other]);
    }
    return clock;
  }

  std::array<Clock, kMaxStreams> clocks_{};
  std::array<bool, kMaxStreams> blocking_{};
  Clock host_{};
};

}  // namespace ctxbroker::test
