// The driver's calls for a graph's life and shape. Every edge is a full dependency, whatever its
// data.
#include <climits>
#include <fstream>
#include <iomanip>

#include "clientlib/cuda/context/module.hpp"
#include "clientlib/cuda/graph/graph.hpp"

namespace ctxbroker::cuda {
namespace {

using Lock = std::lock_guard<std::recursive_mutex>;

CUresult give_graph(CUgraph* handle, const GraphRef& graph) {
  at(handle) = graph->handle();
  program_graphs()[*handle] = graph;
  return kOk;
}

/// With no array, stores the count. Otherwise fills the array, and stores how much of it.
CUresult give_nodes(const std::vector<Node*>& nodes, CUgraphNode* array, std::size_t* count,
                    CUgraphEdgeData* edges = nullptr) {
  const std::size_t room = at(count);
  if (array == nullptr) return give(count, nodes.size());
  for (std::size_t i = 0; i < room; ++i) {
    array[i] = i < nodes.size() ? nodes[i]->handle() : nullptr;
    if (edges != nullptr) edges[i] = {};
  }
  return give(count, std::min(room, nodes.size()));
}

CUresult give_nodes_of(CUgraph handle, bool roots_only, CUgraphNode* array, std::size_t* count) {
  const Lock lock(graph_mutex());
  std::vector<Node*> nodes;
  for (const auto& node : graph_of(handle)->nodes()) {
    if (!roots_only || node->dependencies.empty()) nodes.push_back(node.get());
  }
  return give_nodes(nodes, array, count);
}

CUresult change_edges(CUgraph handle, const CUgraphNode* from, const CUgraphNode* to,
                      std::size_t count, void (*change)(Node&, Node&)) {
  const Lock lock(graph_mutex());
  const GraphRef graph = graph_of(handle);
  for (std::size_t i = 0; i < count; ++i)
    change(graph->own(list(from, count)[i]), graph->own(list(to, count)[i]));
  return kOk;
}

std::shared_ptr<UserObject> object_of(CUuserObject handle, unsigned count) {
  require(count > 0 && count <= INT_MAX, "a bad count of references");
  // One that only graphs hold is no longer the program's, but it may still name it.
  for (const auto& [graph_handle, graph] : program_graphs()) {
    for (const auto& [object, references] : graph->user_objects) {
      if (object.get() == static_cast<void*>(handle)) return object;
    }
  }
  return handles<UserObject>().find(handle, CUDA_ERROR_INVALID_VALUE);
}

}  // namespace

CUresult cuGraphCreate(CUgraph* handle, unsigned flags) {
  const Lock lock(graph_mutex());
  require(flags == 0, "bad flags");
  return give_graph(handle, Graph::create());
}

CUresult cuGraphClone(CUgraph* handle, CUgraph original) {
  const Lock lock(graph_mutex());
  const GraphRef source = graph_of(original);
  require(!source->has_conditions(), "a graph with conditions cannot be cloned",
          CUDA_ERROR_NOT_SUPPORTED);
  return give_graph(handle, source->clone());
}

CUresult cuGraphDestroy(CUgraph handle) {
  const Lock lock(graph_mutex());
  return program_graphs().erase(handle) > 0 ? kOk : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphDestroyNode(CUgraphNode handle) {
  const Lock lock(graph_mutex());
  Node& node = node_of(handle);
  node.graph.remove(node);
  return kOk;
}

CUresult cuGraphNodeFindInClone(CUgraphNode* twin, CUgraphNode original, CUgraph clone) {
  const Lock lock(graph_mutex());
  const std::uint64_t id = node_of(original).id;
  for (const auto& node : graph_of(clone)->nodes()) {
    if (node->original == id) return give(twin, node->handle());
  }
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  const Lock lock(graph_mutex());
  return give(type, type_of(node_of(node).work));
}

CUresult cuGraphNodeGetContainingGraph(CUgraphNode node, CUgraph* graph) {
  const Lock lock(graph_mutex());
  return give(graph, node_of(node).graph.handle());
}

CUresult cuGraphGetId(CUgraph graph, unsigned* id) {
  const Lock lock(graph_mutex());
  return give(id, graph_of(graph)->id);
}

CUresult cuGraphNodeGetLocalId(CUgraphNode node, unsigned* id) {
  const Lock lock(graph_mutex());
  return give(id, node_of(node).local_id);
}

CUresult cuGraphNodeGetToolsId(CUgraphNode handle, unsigned long long* id) {
  const Lock lock(graph_mutex());
  const Node& node = node_of(handle);
  return give(id, std::uint64_t{node.graph.id} << 32 | node.local_id);
}

CUresult cuGraphConditionalHandleCreate(CUgraphConditionalHandle* handle, CUgraph graph,
                                        CUcontext context, unsigned initial, unsigned flags) {
  const Lock lock(graph_mutex());
  require(handle != nullptr && flags <= CU_GRAPH_COND_ASSIGN_DEFAULT,
          "a null pointer or bad flags");
  std::vector<Condition>& conditions = *graph_of(graph)->conditions;
  require(context != nullptr, "the context is null", CUDA_ERROR_INVALID_CONTEXT);
  std::ignore = current(context);
  conditions.push_back({{initial, flags}});
  return give(handle, conditions.size());
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, std::size_t* count) {
  return give_nodes_of(graph, false, nodes, count);
}

CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode* nodes, std::size_t* count) {
  return give_nodes_of(graph, true, nodes, count);
}

CUresult cuGraphGetEdges_v2(CUgraph handle, CUgraphNode* from, CUgraphNode* to,
                            CUgraphEdgeData* edges, std::size_t* count) {
  const Lock lock(graph_mutex());
  require((from == nullptr) == (to == nullptr), "only one of the arrays is given");
  std::vector<Node*> sources;
  std::vector<Node*> targets;
  for (const auto& node : graph_of(handle)->nodes()) {
    sources.insert(sources.end(), node->dependencies.begin(), node->dependencies.end());
    targets.resize(sources.size(), node.get());
  }
  std::size_t room = at(count);
  give_nodes(sources, from, &room);
  return give_nodes(targets, to, count, edges);
}

CUresult cuGraphNodeGetDependencies_v2(CUgraphNode node, CUgraphNode* nodes, CUgraphEdgeData* edges,
                                       std::size_t* count) {
  const Lock lock(graph_mutex());
  return give_nodes(node_of(node).dependencies, nodes, count, edges);
}

CUresult cuGraphNodeGetDependentNodes_v2(CUgraphNode node, CUgraphNode* nodes,
                                         CUgraphEdgeData* edges, std::size_t* count) {
  const Lock lock(graph_mutex());
  return give_nodes(node_of(node).dependents, nodes, count, edges);
}

CUresult cuGraphGetEdges(CUgraph graph, CUgraphNode* from, CUgraphNode* to, std::size_t* count) {
  return cuda::cuGraphGetEdges_v2(graph, from, to, nullptr, count);
}

CUresult cuGraphNodeGetDependencies(CUgraphNode node, CUgraphNode* nodes, std::size_t* count) {
  return cuda::cuGraphNodeGetDependencies_v2(node, nodes, nullptr, count);
}

CUresult cuGraphNodeGetDependentNodes(CUgraphNode node, CUgraphNode* nodes, std::size_t* count) {
  return cuda::cuGraphNodeGetDependentNodes_v2(node, nodes, nullptr, count);
}

CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                std::size_t count) {
  return change_edges(graph, from, to, count, Graph::connect);
}

CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                   const CUgraphEdgeData* /*edges*/, std::size_t count) {
  return change_edges(graph, from, to, count, Graph::connect);
}

CUresult cuGraphRemoveDependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                   std::size_t count) {
  return change_edges(graph, from, to, count, Graph::disconnect);
}

CUresult cuGraphRemoveDependencies_v2(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                      const CUgraphEdgeData* /*edges*/, std::size_t count) {
  return change_edges(graph, from, to, count, Graph::disconnect);
}

CUresult cuGraphDebugDotPrint(CUgraph handle, const char* path, unsigned /*flags*/) {
  constexpr std::array kNames{
      "KERNEL",       "MEMCPY", "MEMSET", "HOST",      "GRAPH",    "EMPTY", "EVENT_WAIT",
      "EVENT_RECORD", "",       "",       "MEM_ALLOC", "MEM_FREE", "",      "CONDITIONAL"};
  const Lock lock(graph_mutex());
  const GraphRef graph = graph_of(handle);
  std::ofstream file(&at(path));
  file << "digraph dot {\n";
  for (const auto& node : graph->nodes()) {
    std::string label = kNames.at(type_of(node->work));
    if (const auto* kernel = std::get_if<KernelWork>(&node->work))
      label += ' ' + kernel->function->name;
    file << "  node_" << node->id << " [label=" << std::quoted(label) << "];\n";
    for (const Node* dependency : node->dependencies)
      file << "  node_" << dependency->id << " -> node_" << node->id << ";\n";
  }
  return file << "}\n" << std::flush ? kOk : CUDA_ERROR_OPERATING_SYSTEM;
}

CUresult cuUserObjectCreate(CUuserObject* handle, void* data, CUhostFn destroy, unsigned count,
                            unsigned flags) {
  require(handle != nullptr && destroy != nullptr && count > 0 && count <= INT_MAX &&
              flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
          "a null pointer, a bad count or bad flags");
  return give(handle, handles<UserObject>().add<CUuserObject>(
                          std::make_shared<UserObject>(data, destroy, count)));
}

CUresult cuUserObjectRetain(CUuserObject handle, unsigned count) {
  const Lock lock(graph_mutex());
  const auto object = object_of(handle, count);
  object->references += count;
  handles<UserObject>().add<CUuserObject>(object);
  return kOk;
}

CUresult cuUserObjectRelease(CUuserObject handle, unsigned count) {
  const Lock lock(graph_mutex());
  const auto object = object_of(handle, count);
  require(count <= object->references, "the program has fewer references");
  if ((object->references -= count) == 0) handles<UserObject>().forget(handle);
  return kOk;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject handle, unsigned count,
                                 unsigned flags) {
  const Lock lock(graph_mutex());
  const GraphRef holder = graph_of(graph);
  const auto object = object_of(handle, count);
  require(flags <= CU_GRAPH_USER_OBJECT_MOVE, "bad flags");
  if (flags == CU_GRAPH_USER_OBJECT_MOVE) cuda::cuUserObjectRelease(handle, count);
  holder->user_objects[object] += count;
  return kOk;
}

CUresult cuGraphReleaseUserObject(CUgraph graph, CUuserObject handle, unsigned count) {
  const Lock lock(graph_mutex());
  auto& objects = graph_of(graph)->user_objects;
  const auto held = objects.find(object_of(handle, count));
  require(held != objects.end() && count <= held->second, "the graph has fewer references");
  if ((held->second -= count) == 0) objects.erase(held);
  return kOk;
}

// Graphs hold their memory for as long as they exist, so what is used is what is reserved.

CUresult cuDeviceGetGraphMemAttribute(CUdevice device, CUgraphMem_attribute attribute,
                                      void* value) {
  std::ignore = gpu_of(device);
  require(attribute <= CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH, "there is no such attribute");
  const auto& memory = forever<GraphMemory>();
  return give(static_cast<cuuint64_t*>(value),
              attribute % 2 == 0 ? memory.now.load() : memory.most.load());
}

CUresult cuDeviceSetGraphMemAttribute(CUdevice device, CUgraphMem_attribute attribute,
                                      void* value) {
  std::ignore = gpu_of(device);
  require((attribute == CU_GRAPH_MEM_ATTR_USED_MEM_HIGH ||
           attribute == CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH) &&
              at(static_cast<cuuint64_t*>(value)) == 0,
          "only a peak can be set, and only to 0");
  forever<GraphMemory>().most = forever<GraphMemory>().now.load();
  return kOk;
}

CUresult cuDeviceGraphMemTrim(CUdevice device) {
  std::ignore = gpu_of(device);
  flush_frees();
  return kOk;
}

}  // namespace ctxbroker::cuda
