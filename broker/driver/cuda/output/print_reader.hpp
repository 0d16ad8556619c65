#pragma once

#include <mutex>
#include <string>

#include "kernels/output_records.hpp"

namespace ctxbroker::broker::cuda {

/// Turns the records of a ring into text. Any kernel can write to the ring, so nothing in it is
/// trusted. Thread-safe.
class PrintReader {
 public:
  /// The most text that take() returns. Widths let a short record stand for much of it.
  static constexpr std::size_t kMaxTextBytes = 32 << 20;

  explicit PrintReader(kernels::PrintRing& ring) : ring_(ring) {}

  /// As KernelOutput::take_printed().
  [[nodiscard]] std::string take();
  [[nodiscard]] kernels::PrintRing& ring() const { return ring_; }

 private:
  /// The size of the record at `position`. It is 0 if no finished record lies there or behind it.
  [[nodiscard]] std::uint32_t await_record(unsigned long long position);

  kernels::PrintRing& ring_;
  std::mutex mutex_;
  unsigned long long abandoned_ = ~0ULL;  // The position of a record whose writer never finished.
};

}  // namespace ctxbroker::broker::cuda
