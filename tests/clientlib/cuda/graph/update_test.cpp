// Changes to a graph that has been instantiated.
#include "tests/clientlib/cuda/graph/support.hpp"

namespace ctxbroker::test {
namespace {

class GraphUpdates : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(GraphUpdates);

void set_triple(const Client& client, CUgraphExec executable, CUgraphNode node, CUdeviceptr words,
                std::uint32_t addend) {
  TripleAndAdd arguments(words, addend);
  const auto kernel = one_block(client.triple_and_add_function, kWords, arguments.list);
  OK(cuGraphExecKernelNodeSetParams(executable, node, &kernel));
}

CUgraphNode move_into(CUgraph parent, const Nodes& after, CUgraph child) {
  CUgraphNodeParams parameters{.type = CU_GRAPH_NODE_TYPE_GRAPH};
  parameters.graph = {child, CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE};
  return add_generic(parent, after, parameters);
}

CLIENT_TEST(GraphUpdates, ReachNodesInChildGraphsAtAnyDepth) {
  const CUdeviceptr words = filled(0);
  CUgraph inner = new_graph();
  const auto first_copy = flat_copy(words, filled(1), kBytes);
  CUgraphNode copying = add(cuGraphAddMemcpyNode, inner, {}, &first_copy, client.context);
  CUgraph middle = new_graph();
  CUgraphNode tripling = add_triple(client, middle, {move_into(middle, {}, inner)}, words, 1);
  CUgraph cloned = new_graph();
  CUgraphNode original = add_triple(client, cloned, {}, words, 0);
  CUgraph outer = new_graph();
  CUgraphNode child = add(cuGraphAddChildGraphNode, outer, {move_into(outer, {}, middle)}, cloned);
  CUgraphExec executable = instantiate(outer);
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(12U));

  const auto second_copy = flat_copy(words, filled(2), kBytes);
  OK(cuGraphExecMemcpyNodeSetParams(executable, copying, &second_copy, client.context));
  set_triple(client, executable, tripling, words, 4);
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(30U));

  CUgraphNode embedded = nodes_of(get_of(cuGraphChildGraphNodeGetGraph, child)).at(0);
  EXPECT_EQ(cuGraphNodeSetEnabled(executable, original, 0), CUDA_ERROR_INVALID_VALUE);
  OK(cuGraphNodeSetEnabled(executable, embedded, 0));
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(10U));

  CUgraph replacement = new_graph();
  add_triple(client, replacement, {}, words, 7);
  OK(cuGraphExecChildGraphNodeSetParams(executable, child, replacement));
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(10U)) << "it stays disabled";
  OK(cuGraphNodeSetEnabled(executable, embedded, 1));
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(37U));

  OK(cuGraphExecUpdate(executable, outer, std::make_unique<CUgraphExecUpdateResultInfo>().get()));
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(12U));
}

CLIENT_TEST(GraphUpdates, TakeAChildGraphOfAnotherTopology) {
  const CUdeviceptr words = filled(1);
  CUgraph one = new_graph();
  add_triple(client, one, {}, words, 1);
  CUgraph two = new_graph();
  add_triple(client, two, {add_triple(client, two, {}, words, 2)}, words, 2);
  CUgraph first = new_graph();
  CUgraphNode child = add(cuGraphAddChildGraphNode, first, {}, one);
  CUgraph second = new_graph();
  add(cuGraphAddChildGraphNode, second, {}, two);
  CUgraphExec executable = instantiate(first);

  CUgraphExecUpdateResultInfo info{};
  // NVIDIA's driver refuses both, but programs written for ctxbroker may rely on them.
  OK(cuGraphExecUpdate(executable, second, &info));
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(17U));
  OK(cuGraphExecChildGraphNodeSetParams(executable, child, one));
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(52U));
}

CLIENT_TEST(GraphUpdates, LeaveLaunchesThatStillWaitAsTheyWere) {
  const CUdeviceptr words = filled(0);
  CUgraph graph = new_graph();
  CUgraphNode node = add_triple(client, graph, {}, words, 0);
  CUgraphExec executable = instantiate(graph);
  Latch latch;
  latch.hold(client.stream);
  std::uint32_t expected = 0;
  for (std::uint32_t round = 1; round <= 12; ++round) {
    set_triple(client, executable, node, words, round);
    // Launches of one executable keep their order, whatever their streams.
    OK(cuGraphLaunch(executable, round % 3 == 0 ? client.other_stream : client.stream));
    expected = expected * 3 + round;
  }
  EXPECT_EQ(cuStreamQuery(client.other_stream), CUDA_ERROR_NOT_READY);
  latch.open();
  EXPECT_THAT(read(words, client.other_stream), Each(expected));
}

CLIENT_TEST(GraphUpdates, MayBeManyAtOnce) {
  constexpr std::uint32_t kNodes = 1500;  // More than one command holds.
  const CUdeviceptr words = filled(0);
  CUgraph graph = new_graph();
  Nodes chain;
  while (chain.size() < kNodes)
    chain.push_back(
        add_triple(client, graph, chain.empty() ? Nodes() : Nodes{chain.back()}, words, 0));
  CUgraphExec executable = instantiate(graph);
  std::uint32_t expected = 0;
  for (std::uint32_t i = 0; i < kNodes; ++i) {
    set_triple(client, executable, chain[i], words, i);
    expected = expected * 3 + i;
  }
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(expected));
}

CLIENT_TEST(GraphUpdates, ForgetTheMemoryThatANodeUsedToName) {
  const CUdeviceptr target = filled(0);
  CUdeviceptr source = get(cuMemAlloc, kPage);
  CUgraph graph = new_graph();
  auto copy = flat_copy(target, source, kBytes);
  CUgraphNode node = add(cuGraphAddMemcpyNode, graph, {}, &copy, client.context);
  CUgraphExec executable = instantiate(graph);
  for (std::uint32_t value = 1; value <= 3; ++value) {
    OK(cuMemFree(std::exchange(source, get(cuMemAlloc, kPage))));
    OK(cuMemsetD32Async(source, value, kWords, client.stream));
    copy = flat_copy(target, source, kBytes);
    OK(cuGraphExecMemcpyNodeSetParams(executable, node, &copy, client.context));
    EXPECT_THAT(run_and_read(executable, target, client.stream), Each(value));
  }
}

CLIENT_TEST(GraphUpdates, MayChangeWhatKindOfMemoryACopyReads) {
  const CUdeviceptr target = filled(0);
  const Words pageable(kWords, 5);
  auto* const pinned = static_cast<std::uint32_t*>(get(cuMemAllocHost, kBytes));
  std::fill_n(pinned, kWords, 6);
  const auto from_host = [&](const void* source) {
    CUDA_MEMCPY3D copy = flat_copy(target, 0, kBytes);
    copy.srcMemoryType = CU_MEMORYTYPE_HOST;
    copy.srcHost = source;
    return copy;
  };
  const CUDA_MEMCPY3D from_device = flat_copy(target, filled(4), kBytes);
  CUgraph graph = new_graph();
  CUgraphNode node = add(cuGraphAddMemcpyNode, graph, {}, &from_device, client.context);
  add_triple(client, graph, {node}, target, 0);
  CUgraphExec executable = instantiate(graph);
  for (const auto& [copy, expected] :
       {std::pair(from_host(pinned), 18U), {from_host(pageable.data()), 15U}, {from_device, 12U}}) {
    OK(cuGraphExecMemcpyNodeSetParams(executable, node, &copy, client.context));
    EXPECT_THAT(run_and_read(executable, target, client.stream), Each(expected));
  }
}

CLIENT_TEST(GraphUpdates, ThatAreRefusedChangeNothing) {
  const CUdeviceptr words = filled(1);
  CUgraph graph = new_graph();
  CUgraphNode node = add_triple(client, graph, {}, words, 1);
  CUgraphExec executable = instantiate(graph);
  TripleAndAdd arguments(words, 9);
  const auto too_large = one_block(client.triple_and_add_function, 4096, arguments.list);
  EXPECT_EQ(cuGraphExecKernelNodeSetParams(executable, node, &too_large), CUDA_ERROR_INVALID_VALUE);
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(4U));
}

}  // namespace
}  // namespace ctxbroker::test
