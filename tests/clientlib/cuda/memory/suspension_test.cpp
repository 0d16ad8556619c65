// What only the driver API can make goes to the host and back too, and a descriptor keeps memory.
#include <csignal>
#include <future>
#include <thread>

#include "tests/clientlib/cuda/graph/support.hpp"
#include "tests/support/own_sockets.hpp"

namespace ctxbroker::test {
namespace {

using namespace std::chrono_literals;

using Suspension = OwnSockets;
CTXBROKER_ON_EVERY_DRIVER(Suspension);
using ExportedDescriptors = Suspension;
CTXBROKER_ON_EVERY_DRIVER(ExportedDescriptors);

void order(decltype(suspend_client) call) {
  const BrokerStatus broker = list_brokers().at(0);
  call(broker, *std::ranges::find(broker.clients, getpid(), &ClientStatus::pid));
}

/// Starts `call` while this process is suspended, and expects it to wait.
template <class Call>
auto across_suspension(const Client& client, const Call& call) {
  order(suspend_client);
  auto result = std::async(std::launch::async, [&] {
    OK(cuCtxSetCurrent(client.context));
    return call();
  });
  EXPECT_EQ(result.wait_for(100ms), std::future_status::timeout);
  order(resume_client);
  return result.get();
}

CLIENT_TEST(Suspension, AGraphIsBuiltUpdatedAndLaunchedAcrossIt) {
  const CUdeviceptr words = filled(0);
  const CUdeviceptr first = get(cuMemAlloc, 4 * kPage);
  const CUdeviceptr second = get(cuMemAlloc, 4 * kPage);
  CUgraph graph = new_graph();
  const CUDA_MEMSET_NODE_PARAMS fill = fill_of(words, 6);
  CUgraphNode filler = add(cuGraphAddMemsetNode, graph, {}, &fill, client.context);
  CUgraphNode triple = add_triple(client, graph, {filler}, words, 1);
  CUDA_MEMCPY3D copy = flat_copy(first, words, kBytes);
  CUgraphNode copier = add(cuGraphAddMemcpyNode, graph, {triple}, &copy, client.context);
  CUgraphExec executable = across_suspension(client, [&] { return instantiate(graph); });
  EXPECT_THAT(run_and_read(executable, first, client.stream), Each(19U));

  OK(cuMemsetD32(first, 0, kWords));
  OK(cuCtxSynchronize());
  const auto launch_and_read = [&](CUdeviceptr result) {
    return across_suspension(client,
                             [&] { return run_and_read(executable, result, client.stream); });
  };
  EXPECT_THAT(launch_and_read(first), Each(19U));
  copy = flat_copy(second, words, kBytes);
  OK(cuGraphExecMemcpyNodeSetParams(executable, copier, &copy, client.context));
  EXPECT_THAT(launch_and_read(second), Each(19U));

  order(suspend_client);
  restart_broker(list_brokers().at(0));
  order(resume_client);
  OK(cuMemsetD32Async(second, 0, kWords, client.stream));
  EXPECT_THAT(run_and_read(executable, second, client.stream), Each(19U));
}

// A driver that kept the pages for the graph would make suspending useless.
GPU_CLIENT_TEST(Suspension, AGraphKeepsNoneOfTheMemoryThatItNames) {
  constexpr std::size_t kSize = 1 << 30;
  const CUdeviceptr words = get(cuMemAlloc, kSize);
  CUgraph graph = new_graph();
  const CUDA_MEMSET_NODE_PARAMS fill = fill_of(words, 6);
  const CUDA_MEMCPY3D copy = flat_copy(words + kSize / 2, words, kSize / 2);
  add(cuGraphAddMemcpyNode, graph, {add(cuGraphAddMemsetNode, graph, {}, &fill, client.context)},
      &copy, client.context);
  CUgraphExec executable = instantiate(graph);
  EXPECT_THAT(run_and_read(executable, words + kSize / 2, client.stream), Each(6U));
  OK(cuMemsetD32(words, 0, kSize / 4));
  OK(cuCtxSynchronize());
  const Session session;
  const std::size_t before = session.memory().free;
  order(suspend_client);
  EXPECT_GT(session.memory().free, before + kSize * 9 / 10);
  order(resume_client);
  EXPECT_THAT(run_and_read(executable, words + kSize / 2, client.stream), Each(6U));
}

CLIENT_TEST(Suspension, VirtualMemoryIsMappedAndUnmappedDuringIt) {
  const CUdeviceptr range = get(cuMemAddressReserve, 3 * kPage, 0, 0, 0);
  const CUmemGenericAllocationHandle pages = get(cuMemCreate, kPage, &kPhysical, 0);
  map_page(range, pages);
  OK(cuMemsetD32(range, 4, kWords));
  OK(cuCtxSynchronize());
  OK(cuMemUnmap(range, kPage));
  order(suspend_client);
  for (int page = 0; page < 3; ++page) map_page(range + page * kPage, pages);
  OK(cuMemUnmap(range, kPage));
  order(resume_client);
  client.triple_and_add(range + kPage, 1, client.stream);
  EXPECT_THAT(read(range + 2 * kPage, client.stream), Each(13U));
}

constexpr auto kByDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

TEST_P(ExportedDescriptors, KeepMemoryAndItsBrokerUntilTheLastIsClosed) {
  const Process daemon(
      {built("bin/ctxbrokerd"), "--backend", std::string(name_of(GetParam())), "--idle-exit", "2"});
  ASSERT_TRUE(eventually([&] { return daemon.err().find("ready: ") != std::string::npos; }));
  Peer maker([](const Line& line) {
    const Client client;
    CUmemAllocationProp properties = kPhysical;
    properties.requestedHandleTypes = kByDescriptor;
    const CUmemGenericAllocationHandle pages = get(cuMemCreate, kPage, &properties, 0);
    OK(cuMemsetD32(reserve_and_map(pages), 41, kWords));
    OK(cuCtxSynchronize());
    int descriptor = -1;
    OK(cuMemExportToShareableHandle(&descriptor, pages, kByDescriptor, 0));
    line.send_descriptor(descriptor);
  });
  const int descriptor = maker.receive_descriptor();
  maker.finish();
  ASSERT_TRUE(eventually([] { return list_brokers().at(0).clients.empty(); }));
  restart_broker(list_brokers().at(0));
  std::this_thread::sleep_for(2500ms);
  ASSERT_TRUE(alive(daemon.pid()));
  EXPECT_EQ(report_brokers().at(0).details().outlived_bytes, kPage);
  for (int importer = 0; importer < 2; ++importer) {
    in_client([&](Client& client) {
      const CUmemGenericAllocationHandle pages =
          get(cuMemImportFromShareableHandle, reinterpret_cast<void*>(std::intptr_t{descriptor}),
              kByDescriptor);
      EXPECT_THAT(read(reserve_and_map(pages), client.stream), Each(41U));
    });
  }
  close(descriptor);
  EXPECT_TRUE(eventually([&] { return !alive(daemon.pid()); }));
}

TEST_P(ExportedDescriptors, MemoryIsFreeWhenTheLastHasBeenClosed) {
  setenv("CTXBROKER_LIMITS", "job=16777216", 1);
  in_client([](Client&) {
    CUmemAllocationProp properties = kPhysical;
    properties.requestedHandleTypes = kByDescriptor;
    for (int round = 0; round < 50; ++round) {
      CUmemGenericAllocationHandle pages = get(cuMemCreate, 6 * kPage, &properties, 0);
      int descriptor = -1;
      OK(cuMemExportToShareableHandle(&descriptor, pages, kByDescriptor, 0));
      OK(cuMemRelease(pages));
      EXPECT_EQ(cuMemCreate(&pages, 6 * kPage, &properties, 0), CUDA_ERROR_OUT_OF_MEMORY);
      close(descriptor);
    }
  });
  unsetenv("CTXBROKER_LIMITS");
}

}  // namespace
}  // namespace ctxbroker::test
