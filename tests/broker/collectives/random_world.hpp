#pragma once

#include <cstddef>
#include <ctxbroker/ctxbroker.hpp>
#include <vector>

namespace ctxbroker::test {

struct WorldShape {
  std::vector<int> broker_of;  ///< By rank.
  int steps = 40;
  std::vector<std::size_t> counts = {0, 1, 3, 1021};  ///< A step's blocks have one of these sizes.
  bool every_kind_in_turn = false;
};

/// Makes up a program for these ranks: three communicators, each with its own order of ranks and
/// its own streams, and collectives, groups of sends and module loads among them. Runs it, a thread
/// and a session for each rank, and expects the results that plain loops give.
void run_random_world(const WorldShape& shape, unsigned seed, const SessionOptions& options);

}  // namespace ctxbroker::test
