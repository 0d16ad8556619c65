// What only the driver API can make outlives the worker too.
#include <csignal>

#include "tests/clientlib/cuda/graph/support.hpp"
#include "tests/support/own_sockets.hpp"

namespace ctxbroker::test {
namespace {

using NewWorkers = OwnSockets;
CTXBROKER_ON_EVERY_DRIVER(NewWorkers);

/// The session must have no work in flight.
void kill_worker() {
  const BrokerStatus before = list_brokers().at(0);
  kill(before.worker_pid, SIGKILL);
  ASSERT_TRUE(eventually([&] {
    const BrokerStatus now = list_brokers().at(0);
    return now.restarts > before.restarts && now.state == BrokerState::kReady;
  }));
}

CLIENT_TEST(NewWorkers, KeepAGraphWithItsUpdatesMadeAndWaiting) {
  const CUdeviceptr freed = filled(0);
  const CUdeviceptr words = filled(1);
  const CUdeviceptr other = filled(0);
  CUgraph graph = new_graph();
  CUgraphNode triple = add_triple(client, graph, {}, words, 1);
  CUDA_MEMCPY3D copy = flat_copy(freed, words, kBytes);
  CUgraphNode copier = add(cuGraphAddMemcpyNode, graph, {triple}, &copy, client.context);
  CUgraphExec executable = instantiate(graph);
  copy = flat_copy(other, words, kBytes);
  OK(cuGraphExecMemcpyNodeSetParams(executable, copier, &copy, client.context));
  const auto launch_with = [&](std::uint32_t addend) {
    TripleAndAdd arguments(words, addend);
    const auto kernel = one_block(client.triple_and_add_function, kWords, arguments.list);
    OK(cuGraphExecKernelNodeSetParams(executable, triple, &kernel));
    OK(cuGraphLaunch(executable, client.stream));
  };
  launch_with(2);
  OK(cuStreamSynchronize(client.stream));
  OK(cuMemFree(freed));

  Latch latch;
  latch.hold(client.stream);
  OK(cuGraphLaunch(executable, client.stream));
  launch_with(3);
  launch_with(4);
  EXPECT_EQ(cuStreamQuery(client.stream), CUDA_ERROR_NOT_READY);
  kill_worker();
  latch.open();
  const std::uint32_t expected = ((5 * 3 + 2) * 3 + 3) * 3 + 4;
  EXPECT_THAT(read(other, client.stream), Each(expected));
  kill_worker();
  EXPECT_THAT(run_and_read(executable, other, client.stream), Each(expected * 3 + 4));
}

CLIENT_TEST(NewWorkers, KeepWorkWhoseGraphAndModuleAreGone) {
  const CUdeviceptr words = filled(1);
  CUmodule module = get(cuModuleLoadData, image().data());
  CUfunction function = get(cuModuleGetFunction, module, "triple_and_add");
  TripleAndAdd arguments(words, 2);
  const auto kernel = one_block(function, kWords, arguments.list);
  CUgraph graph = new_graph();
  add(cuGraphAddKernelNode, graph, {}, &kernel);
  CUgraphExec executable = instantiate(graph);
  Latch latch;
  latch.hold(client.stream);
  OK(cuGraphLaunch(executable, client.stream));
  OK(cuGraphExecDestroy(executable));
  OK(cuStreamDestroy(get(cuStreamCreate, CU_STREAM_NON_BLOCKING)));
  EXPECT_EQ(cuStreamQuery(client.stream), CUDA_ERROR_NOT_READY);
  kill_worker();
  latch.open();
  EXPECT_THAT(read(words, client.stream), Each(5U));
  EXPECT_THAT(read(words, get(cuStreamCreate, CU_STREAM_NON_BLOCKING)), Each(5U));
}

CLIENT_TEST(NewWorkers, KeepVirtualMemoryThatIsMappedTwiceAndReleased) {
  const CUdeviceptr range = get(cuMemAddressReserve, 2 * kPage, 0, 0, 0);
  const CUmemGenericAllocationHandle pages = get(cuMemCreate, kPage, &kPhysical, 0);
  for (const CUdeviceptr at : {range, range + kPage}) OK(cuMemMap(at, kPage, 0, pages, 0));
  OK(cuMemSetAccess(range, 2 * kPage, &kReadWrite, 1));
  OK(cuMemRelease(pages));
  OK(cuMemsetD32Async(range, 4, kWords, client.stream));
  OK(cuStreamSynchronize(client.stream));
  kill_worker();
  client.triple_and_add(range + kPage, 1, client.stream);
  EXPECT_THAT(read(range, client.stream), Each(13U));
}

CLIENT_TEST(NewWorkers, KeepAGraphWhoseMemoryHasBeenMappedAgain) {
  const CUdeviceptr range = get(cuMemAddressReserve, kPage, 0, 0, 0);
  const auto map = [&] {
    const CUmemGenericAllocationHandle pages = get(cuMemCreate, kPage, &kPhysical, 0);
    map_page(range, pages);
    OK(cuMemRelease(pages));
  };
  map();
  CUgraph graph = new_graph();
  const CUDA_MEMSET_NODE_PARAMS fill = fill_of(range, 6);
  add(cuGraphAddMemsetNode, graph, {}, &fill, client.context);
  CUgraphExec executable = instantiate(graph);
  OK(cuMemUnmap(range, kPage));
  map();
  kill_worker();
  EXPECT_THAT(run_and_read(executable, range, client.stream), Each(6U));
}

CLIENT_TEST(NewWorkers, KeepAConstantAndTranslateItsAddressAndItsEnd) {
  CUdeviceptr increment = 0;
  OK(cuModuleGetGlobal(&increment, nullptr, client.module, "increment"));
  OK(cuMemsetD32(increment, 9, 1));
  CUdeviceptr result = filled(0);
  CUdeviceptr end = increment + sizeof(std::uint32_t);
  void* arguments[] = {&increment, &end, &result};
  CUfunction measure_range = client.function("measure_range");
  kill_worker();
  OK(cuLaunchKernel(measure_range, 1, 1, 1, 1, 1, 1, 0, client.stream, arguments, nullptr));
  EXPECT_THAT(read(result, client.stream, 2), ElementsAre(1U, 9U));

  // One that it stores is translated too, but cannot be again.
  OK(cuMemcpyHtoD(result, &increment, sizeof increment));
  OK(cuCtxSynchronize());
  const BrokerReport report = report_brokers().at(0);
  if (on_gpu()) {
    EXPECT_THAT(report.details(report.status().clients.at(0)).not_restorable,
                HasSubstr("__constant__"));
  }
}

TEST_P(NewWorkers, UnderRecoverAConstantThatLostWorkOnlyReadsIsIntact) {
  setenv("CTXBROKER_RECOVER", "1", 1);
  in_client([](Client& client) {
    CUdeviceptr increment = 0;
    OK(cuModuleGetGlobal(&increment, nullptr, client.module, "increment"));
    CUdeviceptr end = increment + sizeof(std::uint32_t);
    CUdeviceptr nowhere = 0;
    void* arguments[] = {&increment, &end, &nowhere};
    OK(cuLaunchKernel(client.function("measure_range"), 1, 1, 1, 1, 1, 1, 0, client.stream,
                      arguments, nullptr));
    EXPECT_EQ(cuStreamSynchronize(client.stream), CUDA_ERROR_ILLEGAL_ADDRESS);
    EXPECT_THAT(read(increment, client.stream, 1), ElementsAre(1U));
  });
  unsetenv("CTXBROKER_RECOVER");
}

CLIENT_TEST(NewWorkers, KeepAKernelsAttributesAndTheLimits) {
  constexpr int kShared = 100 << 10;
  OK(cuFuncSetAttribute(client.triple_and_add_function,
                        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kShared));
  OK(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 2048));
  kill_worker();
  EXPECT_GT(
      get(cuOccupancyMaxActiveBlocksPerMultiprocessor, client.triple_and_add_function, 32, kShared),
      0);
  EXPECT_EQ(get(cuCtxGetLimit, CU_LIMIT_STACK_SIZE), 2048U);
  EXPECT_GT(report_brokers().at(0).details().stack_bytes, 0U);
}

CLIENT_TEST(NewWorkers, KeepASharedEventThatIsStillToCome) {
  const CUdeviceptr words = filled(1);
  CUevent event = get(cuEventCreate, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
  std::ignore = get(cuIpcGetEventHandle, event);
  Latch latch;
  latch.hold(client.stream);
  client.triple_and_add(words, 1, client.stream);
  OK(cuEventRecord(event, client.stream));
  kill_worker();
  EXPECT_EQ(cuEventQuery(event), CUDA_ERROR_NOT_READY);
  OK(cuStreamWaitEvent(client.other_stream, event, 0));
  client.triple_and_add(words, 2, client.other_stream);
  latch.open();
  EXPECT_THAT(read(words, client.other_stream), Each(14U));
}

TEST_P(NewWorkers, UnderRecoverNoHostFunctionRunsOnDroppedWork) {
  setenv("CTXBROKER_RECOVER", "1", 1);
  in_client([](Client& client) {
    const CUdeviceptr words = filled(1);
    std::atomic<int> calls = 0;
    client.triple_and_add(0, 1, client.stream);
    OK(cuLaunchHostFunc(client.stream, count_call, &calls));
    client.triple_and_add(words, 1, client.stream);
    EXPECT_EQ(cuStreamSynchronize(client.stream), CUDA_ERROR_ILLEGAL_ADDRESS);
    EXPECT_EQ(calls, 0);
    OK(cuLaunchHostFunc(client.stream, count_call, &calls));
    EXPECT_THAT(read(words, client.stream), Each(1U));
    EXPECT_EQ(calls, 1);
  });
  unsetenv("CTXBROKER_RECOVER");
}

TEST_P(NewWorkers, UnderRecoverNoThreadOfTheDropInTakesTheError) {
  setenv("CTXBROKER_RECOVER", "1", 1);
  in_client([](Client& client) {
    CUgraph graph = new_graph();
    add_triple(client, graph, {}, 0, 1);
    CUgraphExec executable = instantiate(graph);
    client.dawdle(client.stream);
    for (CUstream stream : {client.stream, client.other_stream})
      OK(cuGraphLaunch(executable, stream));
    EXPECT_TRUE(eventually([] { return list_brokers().at(0).restarts == 1; }));
    EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
    EXPECT_THAT(read(filled(2), client.other_stream), Each(2U));
  });
  unsetenv("CTXBROKER_RECOVER");
}

TEST_P(NewWorkers, ADeadClientsStackAndHeapGoBack) {
  const auto details = [] { return BrokerDetails(report_brokers().at(0).details()); };
  Peer neighbour([](const Line& line) {
    const Client client;
    const std::size_t stack = get(cuCtxGetLimit, CU_LIMIT_STACK_SIZE);
    line.notify();
    line.await();
    EXPECT_EQ(get(cuCtxGetLimit, CU_LIMIT_STACK_SIZE), stack);
    line.notify();
    line.await();
  });
  neighbour.await();
  in_client([&](Client&) {
    OK(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 4096));
    OK(cuCtxSetLimit(CU_LIMIT_MALLOC_HEAP_SIZE, 64 << 20));
    EXPECT_GT(details().stack_bytes, 0U);
    EXPECT_EQ(details().heap_bytes, 64U << 20);
    neighbour.notify();
    neighbour.await();
  });
  EXPECT_TRUE(eventually([&] { return details().stack_bytes == 0 && details().heap_bytes == 0; }));
  neighbour.notify();
  neighbour.finish();
}

}  // namespace
}  // namespace ctxbroker::test
