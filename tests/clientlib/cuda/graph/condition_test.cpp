// Conditional nodes.
#include "tests/clientlib/cuda/graph/support.hpp"

namespace ctxbroker::test {
namespace {

using Handle = CUgraphConditionalHandle;

class Conditions : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(Conditions);

Handle new_condition(const Client& client, CUgraph graph, std::optional<unsigned> initial = {}) {
  return get(cuGraphConditionalHandleCreate, graph, client.context, initial.value_or(0),
             initial ? CU_GRAPH_COND_ASSIGN_DEFAULT : 0U);
}

CUgraphNodeParams conditional(const Client& client, Handle condition,
                              CUgraphConditionalNodeType type, unsigned bodies) {
  CUgraphNodeParams parameters{.type = CU_GRAPH_NODE_TYPE_CONDITIONAL};
  parameters.conditional = {condition, type, bodies, nullptr, client.context};
  return parameters;
}

struct Conditional {
  Conditional(const Client& client, CUgraph graph, const Nodes& after, Handle condition,
              CUgraphConditionalNodeType type, unsigned count = 1) {
    CUgraphNodeParams parameters = conditional(client, condition, type, count);
    node = add_generic(graph, after, parameters);
    bodies.assign(parameters.conditional.phGraph_out, parameters.conditional.phGraph_out + count);
  }

  CUgraphNode node;
  std::vector<CUgraph> bodies;
};

/// Adds the kernel choose or count_down.
CUgraphNode add_setter(const Client& client, const char* name, CUgraph graph, const Nodes& after,
                       Handle condition, CUdeviceptr words) {
  void* arguments[] = {&condition, &words};
  const auto kernel = one_block(client.function(name), 1, arguments);
  return add(cuGraphAddKernelNode, graph, after, &kernel);
}

CUresult try_to_instantiate(CUgraph graph) {
  CUgraphExec executable = nullptr;
  return cuGraphInstantiate(&executable, graph, 0);
}

CLIENT_TEST(Conditions, ChooseAmongBodies) {
  struct Case {
    CUgraphConditionalNodeType type;
    unsigned bodies;
    Words by_choice;  // 10 plus the number of the body that runs, or 0.
  };
  for (const auto& [type, count, by_choice] :
       {Case{CU_GRAPH_COND_TYPE_IF, 1, {0, 10, 10}}, Case{CU_GRAPH_COND_TYPE_IF, 2, {11, 10, 10}},
        Case{CU_GRAPH_COND_TYPE_SWITCH, 3, {10, 11, 12, 0}}}) {
    const CUdeviceptr choice = filled(0);
    const CUdeviceptr words = filled(0);
    CUgraph graph = new_graph();
    const Handle condition = new_condition(client, graph);
    const Conditional node(client, graph,
                           {add_setter(client, "choose", graph, {}, condition, choice)}, condition,
                           type, count);
    for (unsigned i = 0; i < count; ++i) add_triple(client, node.bodies[i], {}, words, 10 + i);
    add_triple(client, graph, {node.node}, words, 0);
    EXPECT_EQ(get_of(cuGraphNodeGetType, node.node), CU_GRAPH_NODE_TYPE_CONDITIONAL);
    CUgraphExec executable = instantiate(graph);
    for (unsigned i = 0; i < by_choice.size(); ++i) {
      OK(cuMemsetD32Async(choice, i, 1, client.stream));
      OK(cuMemsetD32Async(words, 0, kWords, client.stream));
      EXPECT_THAT(run_and_read(executable, words, client.stream), Each(3 * by_choice[i])) << i;
    }
  }
}

CLIENT_TEST(Conditions, LoopsNestAndTheirNodesCanBeUpdated) {
  const CUdeviceptr words = filled(0);
  const CUdeviceptr outer_count = filled(0);
  const CUdeviceptr inner_count = filled(0);
  CUgraph graph = new_graph();
  const auto two = fill_of(outer_count, 2);
  const Handle outer_condition = new_condition(client, graph, 1);
  const Conditional outer(client, graph,
                          {add(cuGraphAddMemsetNode, graph, {}, &two, client.context)},
                          outer_condition, CU_GRAPH_COND_TYPE_WHILE);
  CUgraph body = outer.bodies[0];
  const Handle inner_condition = new_condition(client, body);
  const auto three = fill_of(inner_count, 3);
  CUgraphNode filling = add(cuGraphAddMemsetNode, body, {}, &three, client.context);
  const Conditional inner(
      client, body, {add_setter(client, "choose", body, {filling}, inner_condition, inner_count)},
      inner_condition, CU_GRAPH_COND_TYPE_WHILE);
  add_setter(client, "count_down", body, {inner.node}, outer_condition, outer_count);
  CUgraphNode tripling = add_triple(client, inner.bodies[0], {}, words, 1);
  add_setter(client, "count_down", inner.bodies[0], {}, inner_condition, inner_count);

  CUgraphExec executable = instantiate(graph);
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(364U)) << "six rounds";
  const auto one = fill_of(inner_count, 1);
  OK(cuGraphExecMemsetNodeSetParams(executable, filling, &one, client.context));
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(3280U)) << "two more";
  OK(cuGraphNodeSetEnabled(executable, tripling, 0));
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(3280U));
}

CLIENT_TEST(Conditions, ABodyCanBeCapturedAndAWholeGraphSwapped) {
  const CUdeviceptr words = filled(1);
  const auto build = [&](unsigned initial, std::uint32_t addend) {
    CUgraph graph = new_graph();
    const Conditional node(client, graph, {}, new_condition(client, graph, initial),
                           CU_GRAPH_COND_TYPE_IF);
    OK(cuStreamBeginCaptureToGraph(client.stream, node.bodies[0], nullptr, nullptr, 0,
                                   CU_STREAM_CAPTURE_MODE_GLOBAL));
    client.triple_and_add(words, addend, client.stream);
    EXPECT_EQ(get_of(cuStreamEndCapture, client.stream), node.bodies[0]);
    EXPECT_EQ(cuGraphDestroy(node.bodies[0]), CUDA_ERROR_INVALID_VALUE);
    return graph;
  };
  CUgraphExec executable = instantiate(build(1, 1));
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(4U));
  CUgraphExecUpdateResultInfo info{};
  OK(cuGraphExecUpdate(executable, build(1, 2), &info));
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(14U));
  OK(cuGraphExecUpdate(executable, build(0, 2), &info));
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(14U));
}

CLIENT_TEST(Conditions, WorkOnBothSidesOfAHostNode) {
  const CUdeviceptr words = filled(1);
  const CUdeviceptr yes = filled(1);
  std::atomic<int> calls = 0;
  const CUDA_HOST_NODE_PARAMS host{count_call, &calls};
  CUgraph graph = new_graph();
  Nodes last;
  for (std::uint32_t addend : {1, 2}) {
    const Handle condition = new_condition(client, graph);
    const Conditional node(client, graph,
                           {add_setter(client, "choose", graph, last, condition, yes)}, condition,
                           CU_GRAPH_COND_TYPE_IF);
    add_triple(client, node.bodies[0], {}, words, addend);
    last = {add(cuGraphAddHostNode, graph, {node.node}, &host)};
  }
  EXPECT_THAT(run_and_read(instantiate(graph), words, client.stream), Each(14U));
  EXPECT_EQ(calls, 2);
}

CLIENT_TEST(Conditions, AreRefusedWhereAHostNodeCutsThemOffFromTheirKernel) {
  const CUDA_HOST_NODE_PARAMS host{[](void*) {}, nullptr};
  CUgraph graph = new_graph();
  const Handle condition = new_condition(client, graph);
  CUgraphNode setter = add_setter(client, "choose", graph, {}, condition, filled(1));
  const Conditional node(client, graph, {add(cuGraphAddHostNode, graph, {setter}, &host)},
                         condition, CU_GRAPH_COND_TYPE_IF);
  EXPECT_EQ(try_to_instantiate(graph), CUDA_ERROR_NOT_SUPPORTED);
  EXPECT_THAT(read(filled(2), client.stream), Each(2U));
}

CLIENT_TEST(Conditions, ThatAKernelSetsAfterAHostNodeAreRefusedOnlyIfTheValueWouldLast) {
  const CUDA_HOST_NODE_PARAMS host{[](void*) {}, nullptr};
  const CUdeviceptr words = filled(1);
  const auto build = [&](std::optional<unsigned> initial) {
    CUgraph graph = new_graph();
    const Handle condition = new_condition(client, graph, initial);
    const Conditional node(client, graph, {}, condition, CU_GRAPH_COND_TYPE_IF);
    add_triple(client, node.bodies[0], {}, words, 1);
    add_setter(client, "choose", graph, {add(cuGraphAddHostNode, graph, {node.node}, &host)},
               condition, filled(0));
    return graph;
  };
  EXPECT_EQ(try_to_instantiate(build(std::nullopt)), CUDA_ERROR_NOT_SUPPORTED);
  CUgraphExec executable = instantiate(build(1));
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(4U));
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(13U));
}

CLIENT_TEST(Conditions, MisuseGivesTheDriversCodes) {
  CUgraph graph = new_graph();
  Handle condition = 0;
  EXPECT_EQ(cuGraphConditionalHandleCreate(&condition, graph, client.context, 0, 2),
            CUDA_ERROR_INVALID_VALUE);
  condition = new_condition(client, graph, 1);
  EXPECT_EQ(try_to_instantiate(graph), CUDA_ERROR_INVALID_VALUE) << "no node has the handle";

  const auto try_to_add = [&](CUgraph to, CUgraphConditionalNodeType type, unsigned bodies) {
    CUgraphNodeParams parameters = conditional(client, condition, type, bodies);
    CUgraphNode node = nullptr;
    return cuGraphAddNode(&node, to, nullptr, nullptr, 0, &parameters);
  };
  EXPECT_EQ(try_to_add(new_graph(), CU_GRAPH_COND_TYPE_IF, 1), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(try_to_add(graph, CU_GRAPH_COND_TYPE_IF, 3), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(try_to_add(graph, CU_GRAPH_COND_TYPE_WHILE, 2), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(try_to_add(graph, CU_GRAPH_COND_TYPE_SWITCH, 0), CUDA_ERROR_INVALID_VALUE);
  OK(cuGraphDestroyNode(Conditional(client, graph, {}, condition, CU_GRAPH_COND_TYPE_IF).node));
  const Conditional node(client, graph, {}, condition, CU_GRAPH_COND_TYPE_IF);
  EXPECT_EQ(try_to_add(graph, CU_GRAPH_COND_TYPE_IF, 1), CUDA_ERROR_INVALID_VALUE);

  CUgraph clone = nullptr;
  CUgraphNode child = nullptr;
  EXPECT_EQ(cuGraphClone(&clone, graph), CUDA_ERROR_NOT_SUPPORTED);
  EXPECT_EQ(cuGraphAddChildGraphNode(&child, new_graph(), nullptr, 0, graph),
            CUDA_ERROR_NOT_SUPPORTED);
  EXPECT_EQ(try_to_instantiate(node.bodies[0]), CUDA_ERROR_NOT_SUPPORTED);
  const CUDA_HOST_NODE_PARAMS host{[](void*) {}, nullptr};
  add(cuGraphAddHostNode, node.bodies[0], {}, &host);
  EXPECT_EQ(try_to_instantiate(graph), CUDA_ERROR_INVALID_VALUE);
}

}  // namespace
}  // namespace ctxbroker::test
