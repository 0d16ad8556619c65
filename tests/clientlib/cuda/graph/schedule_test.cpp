// The steps and streams into which a graph is cut, for random graphs.
#include <gtest/gtest.h>

#include <algorithm>
#include <bitset>
#include <random>

#include "clientlib/cuda/graph/schedule.hpp"

namespace ctxbroker::cuda {
namespace {

constexpr std::size_t kMostNodes = 160;
using NodeSet = std::bitset<kMostNodes>;

struct TestGraph {
  void add(bool is_client_node, std::vector<std::uint32_t> after) {
    NodeSet own;
    for (const std::uint32_t earlier : after) (own |= ancestors[earlier]).set(earlier);
    client_nodes[ancestors.size()] = is_client_node;
    ancestors.push_back(own);
    edges.push_back(std::move(after));
  }

  [[nodiscard]] std::vector<Step> steps() const {
    std::vector<NodeToSchedule> nodes;
    for (const auto& after : edges) nodes.push_back({client_nodes[nodes.size()], after});
    return schedule(nodes);
  }

  std::vector<std::vector<std::uint32_t>> edges;
  std::vector<NodeSet> ancestors;
  NodeSet client_nodes;
};

TestGraph random_graph(unsigned seed) {
  std::mt19937 random(seed);
  TestGraph graph;
  for (std::size_t count = random() % kMostNodes; graph.edges.size() < count;) {
    std::vector<std::uint32_t> after;
    for (std::uint32_t i = 0; i < graph.edges.size(); ++i) {
      if (random() % (graph.edges.size() - i + seed % 7) == 0) after.push_back(i);
    }
    graph.add(random() % 8 < seed % 8, after);
  }
  return graph;
}

TEST(GraphSchedule, KeepsEveryEdgeAndAddsNoWaitForAClientNode) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    const TestGraph graph = random_graph(seed);
    const std::vector<Step> steps = graph.steps();
    std::vector<NodeSet> done_by_step;
    std::vector<NodeSet> done_by_stream(kMaxGraphStreams);
    std::vector<bool> after_start(kMaxGraphStreams);
    after_start[0] = true;
    std::vector<std::uint32_t> client_order;
    for (const Step& step : steps) {
      NodeSet& done = done_by_stream.at(step.stream);
      for (const std::size_t earlier : step.waits) {
        ASSERT_TRUE(steps[earlier].awaited);
        done |= done_by_step.at(earlier);
        after_start[step.stream] = true;
      }
      ASSERT_TRUE(after_start[step.stream]);
      NodeSet own;
      for (const std::uint32_t node : step.nodes) own.set(node);
      ASSERT_TRUE((own & done).none());
      for (const std::uint32_t node : step.nodes) {
        ASSERT_TRUE((graph.ancestors[node] & ~(done | own)).none());
        ASSERT_EQ(done & graph.client_nodes, graph.ancestors[node] & graph.client_nodes);
        if (!graph.client_nodes[node]) continue;
        ASSERT_EQ(step.nodes.size(), 1U);
        client_order.push_back(node);
      }
      done_by_step.push_back(done |= own);
    }
    EXPECT_EQ(steps.back().stream, 0U);
    EXPECT_EQ(done_by_step.back().count(), graph.edges.size());
    EXPECT_TRUE(std::ranges::is_sorted(client_order));
  }
}

TEST(GraphSchedule, AGraphWithNoClientNodeIsOneStepAndAChainNeedsNoEvent) {
  TestGraph wide;
  TestGraph chain;
  for (std::uint32_t i = 0; i < 30; ++i) {
    wide.add(false, {});
    chain.add(i % 10 == 5, i == 0 ? std::vector<std::uint32_t>() : std::vector{i - 1});
  }
  EXPECT_EQ(wide.steps().size(), 2 + 1U);
  EXPECT_EQ(chain.steps().size(), 2 + 7U);
  for (const TestGraph& graph : {wide, chain}) {
    for (const Step& step : graph.steps()) EXPECT_TRUE(step.stream == 0 && !step.awaited);
  }
}

TEST(GraphSchedule, HasALimitOfStreams) {
  const std::vector<Step> steps = schedule(std::vector<NodeToSchedule>(1000, {true, {}}));
  EXPECT_EQ(std::ranges::max(steps, {}, &Step::stream).stream, kMaxGraphStreams - 1);
  EXPECT_EQ(steps.back().waits.size(), kMaxGraphStreams - 1);
}

}  // namespace
}  // namespace ctxbroker::cuda
