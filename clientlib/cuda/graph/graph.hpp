// Graphs as programs build them. Everything here needs graph_mutex().
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "clientlib/cuda/base/handles.hpp"
#include "clientlib/cuda/context/capture.hpp"
#include "clientlib/cuda/context/context.hpp"

namespace ctxbroker::cuda {

struct Node {
  [[nodiscard]] CUgraphNode handle() { return reinterpret_cast<CUgraphNode>(this); }

  Graph& graph;
  Work work;
  std::uint64_t id;
  std::uint32_t local_id;      ///< Counts the nodes that were added to its graph before it.
  std::uint64_t original = 0;  ///< The id of the node that it was cloned from.
  bool enabled = true;         ///< Only an executable's snapshot has disabled nodes.
  std::vector<Node*> dependencies;
  std::vector<Node*> dependents;
  std::vector<void*> arguments;  ///< What a caller that asks for a kernel's parameters is given.
  std::vector<CUgraph> bodies;   ///< The same for a conditional node's.
};

/// What a CUgraphConditionalHandle stands for.
struct Condition {
  ipc::Condition start;
  std::weak_ptr<Graph> first_body;  ///< Of the node that reads it, while there is one.
};

/// Calls its destructor function, on a thread of its own, when the last reference is gone.
struct UserObject {
  UserObject(void* pointer, CUhostFn function, unsigned count)
      : data(pointer), destroy(function), references(count) {}
  UserObject(const UserObject&) = delete;
  ~UserObject();

  void* data;
  CUhostFn destroy;
  std::uint64_t references;  ///< The program's own.
};

/// For graphs and executables alike.
[[nodiscard]] std::uint32_t new_graph_id();

class Graph {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  ~Graph();

  /// A graph that has a handle. The result is its only owner, and takes the handle with it.
  [[nodiscard]] static std::shared_ptr<Graph> create();
  [[nodiscard]] CUgraph handle() { return reinterpret_cast<CUgraph>(this); }
  /// With its child graphs and bodies. Only the conditions of an outermost graph are of any use.
  [[nodiscard]] std::shared_ptr<Graph> clone() const;

  Node& add(Work work, std::span<const CUgraphNode> dependencies);
  void remove(Node& node);
  /// Both throw unless the edge is, or is not, there.
  static void connect(Node& from, Node& to);
  static void disconnect(Node& from, Node& to);

  /// Throws unless it is a node of this graph.
  [[nodiscard]] Node& own(CUgraphNode handle) const;
  /// In the order in which they were added.
  [[nodiscard]] const std::vector<std::shared_ptr<Node>>& nodes() const { return nodes_; }
  /// Each after its dependencies, and otherwise in that order. Throws if there is a cycle.
  [[nodiscard]] std::vector<Node*> sorted() const;

  /// Whether this graph, its outermost graph or any of their bodies has made a condition.
  [[nodiscard]] bool has_conditions() const { return !conditions->empty(); }

  const std::uint32_t id = new_graph_id();
  std::map<std::shared_ptr<UserObject>, std::uint64_t> user_objects;
  /// A graph shares these with the bodies of its conditional nodes. A handle is an index plus 1,
  /// as in the driver, so that it means the same in the broker's graph.
  std::shared_ptr<std::vector<Condition>> conditions = std::make_shared<std::vector<Condition>>();
  bool is_body = false;

 private:
  std::uint32_t nodes_added_ = 0;
  std::vector<std::shared_ptr<Node>> nodes_;
};
using GraphRef = std::shared_ptr<Graph>;

/// The graphs that the program itself must destroy.
[[nodiscard]] std::map<CUgraph, GraphRef>& program_graphs();

[[nodiscard]] GraphRef graph_of(CUgraph handle);
[[nodiscard]] Node& node_of(CUgraphNode handle);

[[nodiscard]] CUgraphNodeType type_of(const Work& work);
/// The child graph or the bodies, if the work has any.
[[nodiscard]] std::span<const GraphRef> graphs_in(const Work& work);
/// A copy that shares none of those with `work`.
[[nodiscard]] Work clone_work(const Work& work);

/// The memory is allocated now, and may be named from now on.
[[nodiscard]] AllocWork alloc_work(Context& context, std::uint64_t size);
[[nodiscard]] FreeWork free_work(Address address);
/// Captures an allocation. It may reuse a block that this stream has freed in the same capture.
[[nodiscard]] Address capture_allocation(Stream& stream, Context& context, std::uint64_t size);

/// The bytes that all graphs hold, and their peak.
struct GraphMemory {
  std::atomic<std::uint64_t> now = 0, most = 0;
};

}  // namespace ctxbroker::cuda
