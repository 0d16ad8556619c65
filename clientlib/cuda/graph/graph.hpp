// Graphs as programs build them. Everything here needs graph_mutex().
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "clientlib/cuda/context.hpp"
#include "clientlib/cuda/graph/capture.hpp"
#include "clientlib/cuda/handles.hpp"

namespace ctxbroker::cuda {

struct Node {
  [[nodiscard]] CUgraphNode handle() { return reinterpret_cast<CUgraphNode>(this); }

  Graph& graph;
  Work work;
  std::uint64_t id;
  std::uint64_t original = 0;  ///< The id of the node that it was cloned from.
  std::vector<Node*> dependencies;
  std::vector<Node*> dependents;
  std::vector<void*> arguments;  ///< What a caller that asks for a kernel's parameters is given.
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

class Graph {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  ~Graph();

  /// A graph that has a handle. The result is its only owner, and takes the handle with it.
  [[nodiscard]] static std::shared_ptr<Graph> create();
  [[nodiscard]] CUgraph handle() { return reinterpret_cast<CUgraph>(this); }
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

  std::map<std::shared_ptr<UserObject>, std::uint64_t> user_objects;

 private:
  std::vector<std::shared_ptr<Node>> nodes_;
};
using GraphRef = std::shared_ptr<Graph>;

/// The graphs that the program itself must destroy.
[[nodiscard]] std::map<CUgraph, GraphRef>& program_graphs();

[[nodiscard]] GraphRef graph_of(CUgraph handle);
[[nodiscard]] Node& node_of(CUgraphNode handle);

[[nodiscard]] CUgraphNodeType type_of(const Work& work);
/// A copy that shares no child graph with `work`.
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
