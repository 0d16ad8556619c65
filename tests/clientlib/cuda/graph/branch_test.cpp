// A graph keeps each of its edges, and adds none.
#include <random>
#include <set>

#include "tests/clientlib/cuda/graph/support.hpp"

namespace ctxbroker::test {
namespace {

class Branches : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(Branches);

/// Nodes that note in pinned memory when they ran.
class Turns {
 public:
  Turns(const Client& client, std::size_t count)
      : function_(client.function("take_turn")),
        counter_(filled(0)),
        turns_(static_cast<std::uint32_t*>(get(cuMemAllocHost, count * sizeof(std::uint32_t))),
               count) {}

  CUgraphNode add_node(CUgraph graph, const Nodes& after, std::size_t index) {
    std::uint32_t* own = &turns_[index];
    void* arguments[] = {&counter_, &own};
    const auto kernel = one_block(function_, 1, arguments);
    return add(cuGraphAddKernelNode, graph, after, &kernel);
  }

  Words of_launch(CUgraphExec executable, CUstream stream) {
    OK(cuMemsetD32Async(counter_, 0, 1, stream));
    OK(cuGraphLaunch(executable, stream));
    EXPECT_THAT(read(counter_, stream, 1), ElementsAre(turns_.size()));
    return {turns_.begin(), turns_.end()};
  }

 private:
  CUfunction function_;
  CUdeviceptr counter_;
  std::span<std::uint32_t> turns_;
};

CLIENT_TEST(Branches, GoOnBesideAHostNodeOrAnEventThatWaits) {
  for (const bool on_event : {false, true}) {
    const CUdeviceptr held = filled(1);
    const CUdeviceptr free = filled(1);
    CUevent awaited = get(cuEventCreate, CU_EVENT_DISABLE_TIMING);
    CUevent passed = get(cuEventCreate, CU_EVENT_DISABLE_TIMING);
    Latch latch;
    const CUDA_HOST_NODE_PARAMS host{Latch::wait, &latch};
    CUgraph graph = new_graph();
    CUgraphNode root = add_triple(client, graph, {}, held, 1);
    CUgraphNode waiting = on_event ? add(cuGraphAddEventWaitNode, graph, {root}, awaited)
                                   : add(cuGraphAddHostNode, graph, {root}, &host);
    CUgraphNode late = add_triple(client, graph, {waiting}, held, 2);
    CUgraphNode early =
        add(cuGraphAddEventRecordNode, graph, {add_triple(client, graph, {root}, free, 3)}, passed);
    add_triple(client, graph, {late, early}, held, 0);
    CUgraphExec executable = instantiate(graph);
    if (on_event) {
      latch.hold(client.other_stream);
      OK(cuEventRecord(awaited, client.other_stream));
    }

    OK(cuGraphLaunch(executable, client.stream));
    OK(cuEventSynchronize(passed));
    EXPECT_THAT(read(free, nullptr), Each(6U));
    EXPECT_THAT(read(held, nullptr), Each(4U));
    latch.open();
    EXPECT_THAT(read(held, client.stream), Each(42U));
  }
}

CLIENT_TEST(Branches, WithPageableCopiesDoNotHoldUpTheLaunch) {
  const CUdeviceptr words = filled(0);
  Words from(kWords, 1);
  Words to(kWords, 0);
  auto up = flat_copy(words, reinterpret_cast<CUdeviceptr>(from.data()), kBytes);
  auto down = flat_copy(reinterpret_cast<CUdeviceptr>(to.data()), words, kBytes);
  up.srcMemoryType = down.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
  CUgraph graph = new_graph();
  CUgraphNode uploading = add(cuGraphAddMemcpyNode, graph, {}, &up, client.context);
  add(cuGraphAddMemcpyNode, graph, {add_triple(client, graph, {uploading}, words, 1)}, &down,
      client.context);
  CUgraphExec executable = instantiate(graph);
  Latch latch;
  latch.hold(client.stream);
  OK(cuGraphLaunch(executable, client.stream));
  std::ranges::fill(from, 2);
  latch.open();
  OK(cuStreamSynchronize(client.stream));
  EXPECT_THAT(to, Each(7U));
}

CLIENT_TEST(Branches, AGraphThatChangesItsStreamDoesNotWaitForAHostFunction) {
  const CUdeviceptr words = filled(1);
  CUgraph graph = new_graph();
  add_triple(client, graph, {}, words, 1);
  CUgraphExec executable = instantiate(graph);
  Latch latch;
  CUstream held = get(cuStreamCreate, CU_STREAM_NON_BLOCKING);
  latch.hold(held);
  OK(cuGraphLaunch(executable, client.stream));
  EXPECT_THAT(run_and_read(executable, words, client.other_stream), Each(13U));
  latch.open();
  OK(cuStreamSynchronize(held));
}

CLIENT_TEST(Branches, OfRandomGraphsKeepEveryEdge) {
  constexpr std::size_t kKernels = 24;
  const CUDA_HOST_NODE_PARAMS host{[](void*) {}, nullptr};
  Turns turns(client, kKernels);
  for (unsigned seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    CUgraph graph = new_graph();
    Nodes nodes;
    std::vector<std::set<std::size_t>> kernels_so_far;  // By node, among it and its ancestors.
    std::vector<std::set<std::size_t>> kernels_before;  // By kernel.
    while (kernels_before.size() < kKernels) {
      Nodes after;
      std::set<std::size_t> earlier;
      for (std::size_t i = 0; i < nodes.size(); ++i) {
        if (random() % nodes.size() >= 2) continue;
        after.push_back(nodes[i]);
        earlier.insert(kernels_so_far[i].begin(), kernels_so_far[i].end());
      }
      if (const unsigned kind = random() % 8; kind < seed % 4) {
        nodes.push_back(add(cuGraphAddHostNode, graph, after, &host));
      } else if (kind == 4) {
        nodes.push_back(add(cuGraphAddEmptyNode, graph, after));
      } else {
        CUgraph child = new_graph();
        turns.add_node(child, {}, kernels_before.size());
        nodes.push_back(kind == 5 ? add(cuGraphAddChildGraphNode, graph, after, child)
                                  : turns.add_node(graph, after, kernels_before.size()));
        kernels_before.push_back(earlier);
        earlier.insert(kernels_before.size() - 1);
      }
      kernels_so_far.push_back(earlier);
    }
    CUgraphExec executable = instantiate(graph);
    for (int launch = 0; launch < 4; ++launch) {
      const Words order = turns.of_launch(executable, client.stream);
      for (std::size_t kernel = 0; kernel < kKernels; ++kernel) {
        for (const std::size_t before : kernels_before[kernel])
          ASSERT_LT(order[before], order[kernel]);
      }
    }
  }
}

TEST_P(Branches, RunInEveryOrderOnTheHostDriver) {
  if (on_gpu()) GTEST_SKIP() << "a GPU has an order of its own";
  in_client([](Client& client) {
    Turns turns(client, 3);
    CUgraph graph = new_graph();
    for (std::size_t i = 0; i < 3; ++i) turns.add_node(graph, {}, i);
    CUgraphExec executable = instantiate(graph);
    std::set<Words> orders;
    for (int launch = 0; launch < 60; ++launch)
      orders.insert(turns.of_launch(executable, client.stream));
    EXPECT_EQ(orders.size(), 6U);
  });
}

}  // namespace
}  // namespace ctxbroker::test
