// Graphs: built by hand, captured, updated and nested.
#include <set>
#include <thread>

#include "tests/clientlib/cuda/graph/support.hpp"

namespace ctxbroker::test {
namespace {

using testing::UnorderedElementsAre;

class Graphs : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(Graphs);

CLIENT_TEST(Graphs, AHandBuiltOneCanBeInspectedEditedClonedAndNested) {
  const CUdeviceptr words = filled(0);
  const CUdeviceptr result = filled(0);
  std::atomic<int> calls = 0;
  const auto fill = fill_of(words, 1);
  const auto copy = flat_copy(result, words, kBytes);
  const CUDA_HOST_NODE_PARAMS host{count_call, &calls};
  CUgraph graph = new_graph();
  // Added last step first, so that only the edges give the order.
  CUgraphNode copying = add(cuGraphAddMemcpyNode, graph, {}, &copy, client.context);
  CUgraphNode filling = add(cuGraphAddMemsetNode, graph, {}, &fill, client.context);
  CUgraphNode tripling = add_triple(client, graph, {filling}, words, 1);
  CUgraphNode counting = add(cuGraphAddHostNode, graph, {filling}, &host);
  CUgraphNode join = add(cuGraphAddEmptyNode, graph, {tripling, counting});
  OK(cuGraphAddDependencies(graph, &join, &copying, nullptr, 1));

  EXPECT_THAT(nodes_of(graph, cuGraphGetRootNodes), ElementsAre(filling));
  EXPECT_THAT(neighbours(cuGraphNodeGetDependencies, join),
              UnorderedElementsAre(tripling, counting));
  EXPECT_THAT(neighbours(cuGraphNodeGetDependentNodes, join), ElementsAre(copying));
  std::size_t edges = 0;
  OK(cuGraphGetEdges(graph, nullptr, nullptr, nullptr, &edges));
  EXPECT_EQ(edges, 5U);
  EXPECT_EQ(get_of(cuGraphNodeGetType, counting), CU_GRAPH_NODE_TYPE_HOST);
  EXPECT_EQ(get_of(cuGraphHostNodeGetParams, counting).userData, &calls);
  EXPECT_EQ(get_of(cuGraphMemsetNodeGetParams, filling).value, 1U);
  EXPECT_EQ(get_of(cuGraphMemcpyNodeGetParams, copying).WidthInBytes, kBytes);
  const auto kernel = get_of(cuGraphKernelNodeGetParams, tripling);
  EXPECT_EQ(kernel.func, client.triple_and_add_function);
  EXPECT_EQ(*static_cast<CUdeviceptr*>(kernel.kernelParams[0]), words);

  CUgraphExec original = instantiate(graph);
  OK(cuGraphUpload(original, client.stream));
  CUgraph clone = get(cuGraphClone, graph);
  const auto other_fill = fill_of(words, 2);
  OK(cuGraphMemsetNodeSetParams(get(cuGraphNodeFindInClone, filling, clone), &other_fill));
  OK(cuGraphDestroyNode(get(cuGraphNodeFindInClone, counting, clone)));
  EXPECT_EQ(nodes_of(clone).size(), 4U);
  EXPECT_EQ(nodes_of(graph).size(), 5U);
  OK(cuGraphDestroy(graph));
  EXPECT_THAT(run_and_read(original, result, client.stream), Each(4U));
  EXPECT_THAT(run_and_read(instantiate(clone), result, nullptr), Each(7U));
  EXPECT_EQ(calls, 1);

  CUgraph parent = new_graph();
  CUgraphNode child = add(cuGraphAddChildGraphNode, parent, {}, clone);
  OK(cuGraphDestroy(clone));
  add_triple(client, parent, {child}, result, 2);
  EXPECT_EQ(nodes_of(get_of(cuGraphChildGraphNodeGetGraph, child)).size(), 4U);
  EXPECT_THAT(run_and_read(instantiate(parent), result, client.stream), Each(23U));
}

CLIENT_TEST(Graphs, CaptureFollowsForksAndJoinsAndRunsNothing) {
  const CUdeviceptr left = filled(1);
  const CUdeviceptr right = filled(2);
  CUevent event = get(cuEventCreate, CU_EVENT_DISABLE_TIMING);
  const auto link = [&](CUstream earlier, CUstream later) {
    OK(cuEventRecord(event, earlier));
    OK(cuStreamWaitEvent(later, event, 0));
  };
  struct Info {
    CUstreamCaptureStatus status;
    cuuint64_t id;
    CUgraph graph;
    Nodes last;
  };
  const auto info_of = [](CUstream stream) {
    Info info{};
    const CUgraphNode* last = nullptr;
    std::size_t count = 0;
    OK(cuStreamGetCaptureInfo(stream, &info.status, &info.id, &info.graph, &last, nullptr, &count));
    info.last.assign(last, last + count);
    return info;
  };

  CUgraph graph = capture(client.stream, [&] {
    client.triple_and_add(left, 1, client.stream);
    EXPECT_EQ(info_of(client.other_stream).status, CU_STREAM_CAPTURE_STATUS_NONE);
    link(client.stream, client.other_stream);
    EXPECT_EQ(info_of(client.other_stream).status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
    EXPECT_EQ(info_of(client.other_stream).id, info_of(client.stream).id);
    client.dawdle(client.other_stream);
    client.triple_and_add(right, 1, client.other_stream);
    client.triple_and_add(left, 2, client.stream);
    link(client.other_stream, client.stream);
    const Info joined = info_of(client.stream);
    EXPECT_EQ(joined.last.size(), 2U);
    CUgraphNode by_hand = add_triple(client, joined.graph, joined.last, right, 0);
    OK(cuStreamUpdateCaptureDependencies(client.stream, &by_hand, nullptr, 1,
                                         CU_STREAM_SET_CAPTURE_DEPENDENCIES));
    OK(cuMemcpyDtoDAsync(left, right, sizeof(std::uint32_t), client.stream));
  });
  EXPECT_EQ(get_of(cuStreamIsCapturing, client.other_stream), CU_STREAM_CAPTURE_STATUS_NONE);
  EXPECT_EQ(nodes_of(graph).size(), 6U);
  EXPECT_THAT(read(left, client.stream), Each(1U));
  OK(cuGraphLaunch(instantiate(graph), client.stream));
  EXPECT_THAT(read(left, client.stream, 2), ElementsAre(21, 14));

  CUgraph existing = new_graph();
  const auto fill = fill_of(left, 5);
  CUgraphNode filling = add(cuGraphAddMemsetNode, existing, {}, &fill, client.context);
  OK(cuStreamBeginCaptureToGraph(client.stream, existing, &filling, nullptr, 1,
                                 CU_STREAM_CAPTURE_MODE_RELAXED));
  client.triple_and_add(left, 1, client.stream);
  EXPECT_EQ(get_of(cuStreamEndCapture, client.stream), existing);
  EXPECT_THAT(run_and_read(instantiate(existing), left, client.stream), Each(16U));
}

CLIENT_TEST(Graphs, TheCaptureModeDecidesWhoMayAllocate) {
  // What cuMemAlloc gives in a thread of mode `own` during a capture of mode `mode`.
  const auto allocate = [&](CUstreamCaptureMode mode, bool other_thread, CUstreamCaptureMode own) {
    CUresult code = CUDA_ERROR_UNKNOWN;
    const auto call = [&] {
      CUdeviceptr address = 0;
      OK(cuCtxSetCurrent(client.context));
      OK(cuThreadExchangeStreamCaptureMode(&own));
      code = cuMemAlloc(&address, kBytes);
      OK(cuThreadExchangeStreamCaptureMode(&own));
    };
    OK(cuStreamBeginCapture(client.stream, mode));
    other_thread ? std::jthread(call).join() : call();
    CUgraph graph = nullptr;
    EXPECT_EQ(cuStreamEndCapture(client.stream, &graph),
              code == CUDA_SUCCESS ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    return code;
  };
  constexpr auto kGlobal = CU_STREAM_CAPTURE_MODE_GLOBAL;
  constexpr auto kLocal = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
  constexpr auto kRelaxed = CU_STREAM_CAPTURE_MODE_RELAXED;
  EXPECT_EQ(allocate(kGlobal, true, kGlobal), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_EQ(allocate(kLocal, false, kGlobal), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_EQ(allocate(kLocal, true, kGlobal), CUDA_SUCCESS);
  EXPECT_EQ(allocate(kGlobal, true, kLocal), CUDA_SUCCESS);
  EXPECT_EQ(allocate(kGlobal, false, kRelaxed), CUDA_SUCCESS);
  EXPECT_EQ(allocate(kRelaxed, false, kGlobal), CUDA_SUCCESS);
  EXPECT_THAT(read(filled(1), client.stream), Each(1U));
}

CLIENT_TEST(Graphs, UpdatesChangeLaterLaunchesOnly) {
  const CUdeviceptr words = filled(1);
  const auto chain = [&](const Words& addends) {
    return capture(client.other_stream, [&] {
      for (const std::uint32_t addend : addends)
        client.triple_and_add(words, addend, client.other_stream);
    });
  };
  CUgraph graph = chain({1});
  CUgraphNode node = nodes_of(graph).at(0);
  CUgraphExec executable = instantiate(graph);
  std::atomic<int> calls = 0;
  client.dawdle(client.stream);
  OK(cuLaunchHostFunc(client.stream, count_call, &calls));
  OK(cuGraphLaunch(executable, client.stream));
  TripleAndAdd arguments(words, 2);
  const auto kernel = one_block(client.triple_and_add_function, kWords, arguments.list);
  OK(cuGraphExecKernelNodeSetParams(executable, node, &kernel));
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(14U));

  OK(cuGraphNodeSetEnabled(executable, node, 0));
  unsigned enabled = 1;
  OK(cuGraphNodeGetEnabled(executable, node, &enabled));
  EXPECT_EQ(enabled, 0U);
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(14U));
  OK(cuGraphNodeSetEnabled(executable, node, 1));

  CUgraphExecUpdateResultInfo info{};
  OK(cuGraphExecUpdate(executable, chain({8}), &info));
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(50U));
  EXPECT_EQ(cuGraphExecUpdate(executable, chain({1, 1}), &info),
            CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
  EXPECT_EQ(info.result, CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED);
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(158U));

  const CUdeviceptr result = filled(0);
  auto fill = fill_of(words, 1);
  auto copy = flat_copy(filled(0), words, kBytes);
  std::atomic<int> other_calls = 0;
  CUDA_HOST_NODE_PARAMS host{count_call, &calls};
  graph = new_graph();
  CUgraphNode filling = add(cuGraphAddMemsetNode, graph, {}, &fill, client.context);
  CUgraphNode copying = add(cuGraphAddMemcpyNode, graph, {filling}, &copy, client.context);
  CUgraphNode counting = add(cuGraphAddHostNode, graph, {copying}, &host);
  executable = instantiate(graph);
  fill.value = 6;
  copy.dstDevice = result;
  host.userData = &other_calls;
  OK(cuGraphExecMemsetNodeSetParams(executable, filling, &fill, client.context));
  OK(cuGraphExecMemcpyNodeSetParams(executable, copying, &copy, client.context));
  OK(cuGraphExecHostNodeSetParams(executable, counting, &host));
  EXPECT_THAT(run_and_read(executable, result, client.stream), Each(6U));
  EXPECT_EQ(other_calls, 1);
  EXPECT_EQ(get_of(cuGraphMemsetNodeGetParams, filling).value, 1U);
}

CLIENT_TEST(Graphs, EventNodesOrderWorkOutsideTheGraph) {
  const CUdeviceptr words = filled(1);
  CUevent before = get(cuEventCreate, CU_EVENT_DISABLE_TIMING);
  CUevent after = get(cuEventCreate, CU_EVENT_DISABLE_TIMING);
  CUgraph graph = new_graph();
  CUgraphNode waiting = add(cuGraphAddEventWaitNode, graph, {}, before);
  CUgraphNode recording = add(cuGraphAddEventRecordNode, graph,
                              {add_triple(client, graph, {waiting}, words, 2)}, after);
  EXPECT_EQ(get_of(cuGraphEventWaitNodeGetEvent, waiting), before);
  EXPECT_EQ(get_of(cuGraphEventRecordNodeGetEvent, recording), after);
  CUgraph captured = capture(client.stream, [&] {
    OK(cuStreamWaitEvent(client.stream, before, CU_EVENT_WAIT_EXTERNAL));
    client.triple_and_add(words, 2, client.stream);
    OK(cuEventRecordWithFlags(after, client.stream, CU_EVENT_RECORD_EXTERNAL));
  });
  for (CUgraphExec executable : {instantiate(graph), instantiate(captured)}) {
    OK(cuMemsetD32Async(words, 1, kWords, client.stream));
    client.dawdle(client.stream);
    client.triple_and_add(words, 1, client.stream);
    OK(cuEventRecord(before, client.stream));
    OK(cuGraphLaunch(executable, client.other_stream));
    OK(cuStreamWaitEvent(nullptr, after, 0));
    EXPECT_THAT(read(words, nullptr), Each(14U));
  }
}

CLIENT_TEST(Graphs, MemoryNodesAllocateAtEachLaunch) {
  const CUdeviceptr result = filled(0);
  CUgraphExec scratch = instantiate(capture(client.stream, [&] {
    const CUdeviceptr temporary = get(cuMemAllocAsync, kBytes, client.stream);
    OK(cuMemcpyDtoDAsync(temporary, result, kBytes, client.stream));
    client.triple_and_add(temporary, 1, client.stream);
    OK(cuMemcpyDtoDAsync(result, temporary, kBytes, client.stream));
    OK(cuMemFreeAsync(temporary, client.stream));
  }));
  for (const unsigned expected : {1, 4, 13}) {
    EXPECT_THAT(run_and_read(scratch, result, client.stream), Each(expected));
  }

  // This allocation outlives the launch, so the next launch must free it first.
  CUDA_MEM_ALLOC_NODE_PARAMS allocation{.poolProps = kPool, .bytesize = kBytes};
  CUgraph graph = new_graph();
  CUgraphNode allocating = add(cuGraphAddMemAllocNode, graph, {}, &allocation);
  EXPECT_EQ(get_of(cuGraphMemAllocNodeGetParams, allocating).dptr, allocation.dptr);
  const auto fill = fill_of(allocation.dptr, 8);
  add(cuGraphAddMemsetNode, graph, {allocating}, &fill, client.context);
  CUgraphExec lasting = instantiate(graph, CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
  EXPECT_EQ(get_of(cuGraphExecGetFlags, lasting), CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
  for (int i = 0; i < 2; ++i) {
    EXPECT_THAT(run_and_read(lasting, allocation.dptr, client.stream), Each(8U));
  }
  OK(cuMemFreeAsync(allocation.dptr, client.stream));
  EXPECT_THAT(run_and_read(lasting, allocation.dptr, client.stream), Each(8U));
  OK(cuDeviceGraphMemTrim(0));
}

CLIENT_TEST(Graphs, AUserObjectLivesUntilItsLastGraphHasRun) {
  std::atomic<int> destroyed = 0;
  const CUdeviceptr words = filled(1);
  CUuserObject object =
      get(cuUserObjectCreate, &destroyed, count_call, 1U, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  CUgraph graph = new_graph();
  add_triple(client, graph, {}, words, 1);
  OK(cuUserObjectRetain(object, 1));
  OK(cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
  OK(cuUserObjectRelease(object, 1));
  CUgraph clone = get(cuGraphClone, graph);
  OK(cuGraphDestroy(graph));
  CUgraphExec executable = instantiate(clone);
  OK(cuGraphDestroy(clone));

  Gate gate(client, client.stream);
  OK(cuGraphLaunch(executable, client.stream));
  OK(cuGraphExecDestroy(executable));
  EXPECT_EQ(destroyed, 0);
  gate.open();
  EXPECT_THAT(read(words, client.stream), Each(4U));
  EXPECT_TRUE(eventually([&] { return destroyed == 1; }));
}

CLIENT_TEST(Graphs, AChildsUserObjectLivesUntilTheLaunchHasRun) {
  std::atomic<int> destroyed = 0;
  const CUdeviceptr words = filled(1);
  CUuserObject object =
      get(cuUserObjectCreate, &destroyed, count_call, 1U, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  CUgraph child = new_graph();
  add_triple(client, child, {}, words, 1);
  OK(cuGraphRetainUserObject(child, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
  CUgraph graph = new_graph();
  add(cuGraphAddChildGraphNode, graph, {}, child);
  CUgraphExec executable = instantiate(graph);
  for (CUgraph each : {child, graph}) OK(cuGraphDestroy(each));

  Latch latch;
  latch.hold(client.stream);
  OK(cuGraphLaunch(executable, client.stream));
  OK(cuGraphExecDestroy(executable));
  std::this_thread::sleep_for(std::chrono::milliseconds(50));  // It would end on another thread.
  EXPECT_EQ(destroyed, 0);
  latch.open();
  EXPECT_THAT(read(words, client.stream), Each(4U));
  EXPECT_TRUE(eventually([&] { return destroyed == 1; }));
}

CLIENT_TEST(Graphs, ThatNameFreedMemoryFailTheirLaunchAndTheSessionGoesOn) {
  const CUdeviceptr words = filled(1);
  const CUdeviceptr other = filled(1);
  CUgraph graph = new_graph();
  const auto fill = fill_of(words, 5);
  CUgraphNode node = add(cuGraphAddMemsetNode, graph, {}, &fill, client.context);
  CUgraphExec executable = instantiate(graph);
  OK(cuMemFree(words));
  EXPECT_EQ(cuGraphLaunch(executable, client.stream), CUDA_ERROR_INVALID_VALUE);
  const auto mended = fill_of(other, 5);
  OK(cuGraphExecMemsetNodeSetParams(executable, node, &mended, client.context));
  EXPECT_THAT(run_and_read(executable, other, client.stream), Each(5U));
}

CLIENT_TEST(Graphs, ACaptureReusesWhatItsStreamHasFreed) {
  OK(cuStreamBeginCapture(client.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  std::set<CUdeviceptr> addresses;
  for (int i = 0; i < 40; ++i) {
    const CUdeviceptr block = get(cuMemAllocAsync, std::size_t{256} << 20, client.stream);
    addresses.insert(block);
    OK(cuMemFreeAsync(block, client.stream));
  }
  OK(cuGraphDestroy(get_of(cuStreamEndCapture, client.stream)));
  EXPECT_EQ(addresses.size(), 1U);
}

CLIENT_TEST(Graphs, AResetEndsACapture) {
  OK(cuStreamBeginCapture(client.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  OK(cuDevicePrimaryCtxReset(0));
  OK(cuCtxSetCurrent(get(cuDevicePrimaryCtxRetain, 0)));
  EXPECT_THAT(read(filled(3), nullptr), Each(3U));
}

}  // namespace
}  // namespace ctxbroker::test
