// `ctxbroker top`.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "tools/cli/survey.hpp"

namespace ctxbroker::cli {

struct TopOptions {
  std::chrono::milliseconds interval{1000};
  std::optional<std::uint64_t> frames;  ///< 0 for no end. Default: 0 on a terminal, else 1.
  bool json = false;
};

/// Prints the frames, on a terminal each over the last, and returns 0. It changes no mode of the
/// terminal, so any signal may end or suspend it.
[[nodiscard]] int watch_clients(const Filter& filter, const TopOptions& options);

}  // namespace ctxbroker::cli
