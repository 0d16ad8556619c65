// Shorthands for the tests of graphs.
#pragma once

#include "tests/clientlib/cuda/client.hpp"

namespace ctxbroker::test {

using Nodes = std::vector<CUgraphNode>;

inline CUgraph new_graph() { return get(cuGraphCreate, 0U); }
inline CUgraphExec instantiate(CUgraph graph, unsigned long long flags = 0) {
  return get(cuGraphInstantiate, graph, flags);
}

/// Adds a node with one of the cuGraphAdd functions.
template <class Add, class... Rest>
CUgraphNode add(Add function, CUgraph graph, const Nodes& after, Rest... rest) {
  return get(function, graph, after.data(), after.size(), rest...);
}

inline CUgraphNode add_triple(const Client& client, CUgraph graph, const Nodes& after,
                              CUdeviceptr words, std::uint32_t addend) {
  TripleAndAdd arguments(words, addend);
  const auto kernel = one_block(client.triple_and_add_function, kWords, arguments.list);
  return add(cuGraphAddKernelNode, graph, after, &kernel);
}

inline CUDA_MEMSET_NODE_PARAMS fill_of(CUdeviceptr words, unsigned value) {
  return {words, 0, value, sizeof(std::uint32_t), kWords, 1};
}

inline Nodes nodes_of(CUgraph graph, decltype(cuGraphGetNodes)* list = cuGraphGetNodes) {
  std::size_t count = 0;
  OK(list(graph, nullptr, &count));
  Nodes nodes(count);
  if (count > 0) OK(list(graph, nodes.data(), &count));
  return nodes;
}

inline Nodes neighbours(decltype(cuGraphNodeGetDependencies)* list, CUgraphNode node) {
  Nodes nodes(8);
  std::size_t count = nodes.size();
  OK(list(node, nodes.data(), nullptr, &count));
  nodes.resize(count);
  return nodes;
}

inline Words run_and_read(CUgraphExec graph, CUdeviceptr words, CUstream stream) {
  OK(cuGraphLaunch(graph, stream));
  return read(words, stream);
}

inline CUgraph capture(CUstream stream, const std::function<void()>& body) {
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  body();
  return get_of(cuStreamEndCapture, stream);
}

inline CUgraphNode add_generic(CUgraph graph, const Nodes& after, CUgraphNodeParams& parameters) {
  return get(cuGraphAddNode, graph, after.data(), nullptr, after.size(), &parameters);
}

/// A host function that returns only after open(). So the broker holds back all that follows it.
class Latch {
 public:
  Latch() = default;
  Latch(const Latch&) = delete;
  ~Latch() { open(); }

  static void wait(void* latch) {
    EXPECT_TRUE(eventually([&] { return static_cast<Latch*>(latch)->open_.load(); }));
  }
  void hold(CUstream stream) { OK(cuLaunchHostFunc(stream, wait, this)); }
  void open() { open_ = true; }

 private:
  std::atomic<bool> open_ = false;
};

}  // namespace ctxbroker::test
