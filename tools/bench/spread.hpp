#pragma once

#include <algorithm>
#include <vector>

namespace ctxbroker::bench {

/// Of a figure over the repeats.
struct Spread {
  double median = 0;
  double min = 0;
  double max = 0;

  /// `values` must not be empty.
  [[nodiscard]] static Spread of(std::vector<double> values) {
    std::ranges::sort(values);
    const double middle = (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
    return {middle, values.front(), values.back()};
  }
};

}  // namespace ctxbroker::bench
