// The training text, and the batches drawn from it.
#pragma once

#include <string>
#include <string_view>

#include "tools/train/job.hpp"

namespace ctxbroker::train {

/// Reads a file or a pipe. Throws std::invalid_argument, naming cause and cure, unless it holds
/// between kWindow bytes and 1 GiB.
[[nodiscard]] std::string read_text(const std::string& path);

/// Windows [begin, end) of each global batch.
struct Share {
  int begin = 0;
  int end = 0;
};

/// The shares of the ranks tile the batch, and differ in size by one at most.
[[nodiscard]] Share share_of(const Job& job, int rank);

/// The windows of `share` at `step`, one after another. The number of ranks plays no part.
[[nodiscard]] std::string draw_windows(std::string_view text, const Job& job, int step,
                                       Share share);

}  // namespace ctxbroker::train
