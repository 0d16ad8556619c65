// Cuts a graph into steps, and spreads the steps over streams.
//
// A *client node* is one that the client queues at each launch: a host function, an event, a
// collective, or a copy of pageable memory. It can wait for anything, even for another branch of
// the same graph. So no node may come to wait for a client node that is not among its ancestors.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace ctxbroker::cuda {

struct NodeToSchedule {
  bool is_client_node;
  std::span<const std::uint32_t> after;  ///< Earlier nodes.
};

/// One client node, or other nodes that all have the same client nodes before and after them.
struct Step {
  std::vector<std::uint32_t> nodes;  ///< In ascending order.
  std::size_t stream = 0;            ///< 0 is the stream of the launch.
  std::vector<std::size_t> waits;    ///< Earlier steps on other streams.
  bool awaited = false;              ///< Whether it is among another step's waits.
};

/// With more branches than this at one time, some share a stream.
inline constexpr std::size_t kMaxGraphStreams = 256;

/// The steps in the order in which to queue them, which keeps the order of the client nodes. The
/// first and the last are on stream 0 and have no nodes; all others run between those two.
[[nodiscard]] std::vector<Step> schedule(std::span<const NodeToSchedule> nodes);

}  // namespace ctxbroker::cuda
