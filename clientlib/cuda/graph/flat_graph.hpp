// A graph as one list of nodes, with its child graphs dissolved.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "clientlib/cuda/graph/graph.hpp"

namespace ctxbroker::cuda {

struct FlatNode {
  const Node* source;                ///< Null for a node that only joins many others.
  std::vector<std::uint32_t> after;  ///< Earlier nodes of the same body.
  /// An ipc::NodeWork, or nothing if the client must queue the work at each launch.
  std::optional<std::vector<std::byte>> encoded;
  std::vector<std::vector<FlatNode>> bodies;  ///< Of a conditional node.
};

struct FlatGraph {
  std::vector<FlatNode> nodes;
  /// What a launch leaves allocated.
  std::map<Address, std::shared_ptr<core::Allocation>> allocations;
};

/// Throws if the graph cannot be instantiated for this context. Needs graph_mutex().
[[nodiscard]] FlatGraph flatten(const Graph& graph, Context& context);

/// As FlatNode::encoded, for work that holds no graph. Throws if the driver would refuse it.
[[nodiscard]] std::optional<std::vector<std::byte>> encode(const Work& work, bool enabled,
                                                           Context& context);

}  // namespace ctxbroker::cuda
