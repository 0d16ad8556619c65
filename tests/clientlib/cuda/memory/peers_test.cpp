// Memory and events that cross from one broker to another.
#include <csignal>

#include "tests/clientlib/cuda/devices.hpp"
#include "tests/clientlib/cuda/graph/support.hpp"
#include "tests/support/own_sockets.hpp"

namespace ctxbroker::test {
namespace {

constexpr std::size_t kPage = 2 << 20;
constexpr auto kReadWrite = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
constexpr auto kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

using Peers = OwnSockets;
CTXBROKER_ON_EVERY_DRIVER(Peers);

/// A Client whose context is a new one on `device`. It is left current.
Client client_on(CUdevice device) {
  Client client;
  OK(cuCtxCreate(&client.context, nullptr, 0, device));
  OK(cuModuleLoadData(&client.module, image().data()));
  OK(cuStreamCreate(&client.stream, CU_STREAM_NON_BLOCKING));
  client.triple_and_add_function = client.function("triple_and_add");
  client.linger_function = client.function("linger");
  client.gate_function = client.function("gate");
  (void)read(filled(0), client.stream);
  return client;
}

/// Runs body(owner, user) with two brokers, and the owner's context current.
void on_two_brokers(const std::function<void(const Client&, const Client&)>& body) {
  with_devices("1", "2", "2", [&] {
    const Client user = client_on(1);
    body(client_on(0), user);
  });
}

void enter(const Client& client) { OK(cuCtxSetCurrent(client.context)); }

CUdeviceptr filled_pages(std::uint32_t value) {
  const CUdeviceptr words = get(cuMemAlloc, 2 * kPage);
  OK(cuMemsetD32(words, value, kWords));
  OK(cuCtxSynchronize());
  return words;
}

BrokerStatus broker_named(const std::string& name) {
  const std::vector<BrokerStatus> all = list_brokers();
  return *std::ranges::find(all, name, &BrokerStatus::name);
}

TEST_P(Peers, KernelsUseEarlierAndLaterAllocations) {
  on_two_brokers([](const Client& owner, const Client& user) {
    std::vector all{filled(1), filled_pages(1)};
    enter(user);
    OK(cuCtxEnablePeerAccess(owner.context, 0));
    EXPECT_EQ(cuCtxEnablePeerAccess(owner.context, 0), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    for (int round = 0; round < 5; ++round) {
      enter(owner);
      all.insert(all.end(), {filled(1), filled_pages(1)});
      enter(user);
      for (const CUdeviceptr words : all) user.triple_and_add(words, 2, user.stream);
      OK(cuStreamSynchronize(user.stream));
      enter(owner);
      for (const CUdeviceptr words : std::exchange(all, {})) {
        EXPECT_THAT(read(words, owner.stream), Each(5U));
        OK(cuMemFree(words));
      }
    }
  });
}

TEST_P(Peers, ACopyDoesNotWaitButTheFreeOfItsSourceDoes) {
  on_two_brokers([](const Client& owner, const Client& user) {
    const CUdeviceptr source = filled_pages(7);
    enter(user);
    const CUdeviceptr target = filled(0);
    Gate unrelated(user, get(cuStreamCreate, CU_STREAM_NON_BLOCKING));
    Gate gate(user, user.stream);
    user.dawdle(user.stream);
    OK(cuMemcpyPeerAsync(target, user.context, source, owner.context, kBytes, user.stream));
    gate.open();
    enter(owner);
    OK(cuMemFree(source));
    unrelated.open();
    enter(user);
    EXPECT_EQ(cuStreamQuery(user.stream), CUDA_SUCCESS);
    EXPECT_THAT(read(target, user.stream), Each(7U));
  });
}

TEST_P(Peers, AFreedBlockIsNotReusedUnderAPeersKernel) {
  on_two_brokers([](const Client& owner, const Client& user) {
    const CUdeviceptr small = filled(1);
    enter(user);
    OK(cuCtxEnablePeerAccess(owner.context, 0));
    user.dawdle(user.stream);
    user.triple_and_add(small, 2, user.stream);
    enter(owner);
    OK(cuMemFree(small));
    const CUdeviceptr next = filled(4);
    OK(cuStreamSynchronize(user.stream));
    EXPECT_THAT(read(next, owner.stream), Each(4U));
  });
}

TEST_P(Peers, PoolsAndVirtualMemoryTakeAccessFromAnotherBroker) {
  on_two_brokers([](const Client& owner, const Client& user) {
    CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 1}, kReadWrite};
    CUmemoryPool pool = get(cuDeviceGetDefaultMemPool, 0);
    OK(cuMemPoolSetAccess(pool, &access, 1));
    EXPECT_EQ(get(cuMemPoolGetAccess, pool, &access.location), kReadWrite);
    const CUdeviceptr pooled = get(cuMemAllocAsync, kBytes, owner.stream);

    const CUmemAllocationProp physical{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    const CUdeviceptr mapped = get(cuMemAddressReserve, kPage, 0UL, 0ULL, 0ULL);
    for (std::uint32_t round = 0; round < 2; ++round) {
      const auto pages = get(cuMemCreate, kPage, &physical, 0ULL);
      OK(cuMemMap(mapped, kPage, 0, pages, 0));
      OK(cuMemRelease(pages));
      const std::array both{CUmemAccessDesc{physical.location, kReadWrite}, access};
      OK(cuMemSetAccess(mapped, kPage, both.data(), both.size()));
      EXPECT_EQ(get(cuMemGetAccess, &access.location, mapped), kReadWrite);
      for (const CUdeviceptr words : {pooled, mapped}) {
        OK(cuMemsetD32Async(words, round, kWords, owner.stream));
        OK(cuStreamSynchronize(owner.stream));
        user.triple_and_add(words, 2, user.stream);
        OK(cuStreamSynchronize(user.stream));
        EXPECT_THAT(read(words, owner.stream), Each(round * 3 + 2));
      }
      OK(cuMemUnmap(mapped, kPage));
    }
    OK(cuMemAddressFree(mapped, kPage));
  });
}

TEST_P(Peers, APoolWaitsForNoWorkOfAPeer) {
  on_two_brokers([](const Client& owner, const Client& user) {
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 1}, kReadWrite};
    OK(cuMemPoolSetAccess(get(cuDeviceGetDefaultMemPool, 0), &access, 1));
    enter(user);
    Gate gate(user, user.stream);
    enter(owner);
    for (int round = 0; round < 3; ++round) {
      OK(cuMemFreeAsync(get(cuMemAllocAsync, kBytes, owner.stream), owner.stream));
      OK(cuStreamSynchronize(owner.stream));
      OK(cuMemFree(get(cuMemAllocAsync, kBytes, owner.stream)));
    }
    gate.open();
  });
}

TEST_P(Peers, AnImportedPoolStaysOnItsDeviceAndGivesAccessToAnother) {
  Peer importer([](const Line& line) {
    use_devices("1", "2", "2");
    const Client user = client_on(1);
    CUmemoryPool pool = get(cuMemPoolImportFromShareableHandle,
                            pointer_to(line.receive_descriptor()), kDescriptor, 0ULL);
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 1}, kReadWrite};
    std::array<CUdeviceptr, 2> blocks{};
    for (CUdeviceptr& words : blocks) {
      auto exported = line.receive<CUmemPoolPtrExportData>();
      words = get(cuMemPoolImportPointer, pool, &exported);
      if (&words == blocks.data()) OK(cuMemPoolSetAccess(pool, &access, 1));
      int device = -1;
      OK(cuPointerGetAttribute(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, words));
      EXPECT_EQ(device, 0);
      user.triple_and_add(words, 2, user.stream);
    }
    OK(cuStreamSynchronize(user.stream));
    line.notify();
  });
  with_devices("1", "2", "2", [&] {
    const Client owner;
    const CUmemPoolProps properties{CU_MEM_ALLOCATION_TYPE_PINNED, kDescriptor, kDeviceZero};
    CUmemoryPool pool = get(cuMemPoolCreate, &properties);
    int descriptor = -1;
    OK(cuMemPoolExportToShareableHandle(&descriptor, pool, kDescriptor, 0));
    importer.send_descriptor(descriptor);
    std::array<CUdeviceptr, 2> blocks{};
    for (CUdeviceptr& words : blocks) {
      words = get(cuMemAllocFromPoolAsync, 16 * kPage, pool, owner.stream);
      OK(cuMemsetD32Async(words, 1, kWords, owner.stream));
      OK(cuStreamSynchronize(owner.stream));
      importer.send(get(cuMemPoolExportPointer, words));
    }
    importer.await();
    for (const CUdeviceptr words : blocks) EXPECT_THAT(read(words, owner.stream), Each(5U));
  });
  importer.finish();
}

TEST_P(Peers, AShareableHandleServesAnotherBrokerIfItsImporterSeesTheMakers) {
  Peer maker([](const Line& line) {
    use_devices("1", "2", "2");
    const Client owner = client_on(1);
    const CUmemAllocationProp physical{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .requestedHandleTypes = kDescriptor,
                                       .location = {CU_MEM_LOCATION_TYPE_DEVICE, 1}};
    const auto pages = get(cuMemCreate, kPage, &physical, 0ULL);
    const CUdeviceptr words = reserve_and_map(pages, 1);
    OK(cuMemsetD32(words, 1, kWords));
    OK(cuCtxSynchronize());
    int descriptor = -1;
    OK(cuMemExportToShareableHandle(&descriptor, pages, kDescriptor, 0));
    line.send_descriptor(descriptor);
    line.await();
    EXPECT_THAT(read(words, owner.stream), Each(4U));
    line.send(testing::Test::HasFailure());
    line.await();
  });
  Peer importer([](const Line& line) {
    use_devices("1", "2", "2");
    const Client user = client_on(0);
    const int descriptor = line.receive_descriptor();
    const auto pages = get(cuMemImportFromShareableHandle, pointer_to(descriptor), kDescriptor);
    close(descriptor);
    EXPECT_EQ(get(cuMemGetAllocationPropertiesFromHandle, pages).location.id, 1);
    const CUdeviceptr words = reserve_and_map(pages, 0);
    user.triple_and_add(words, 1, user.stream);
    OK(cuStreamSynchronize(user.stream));
    line.notify();
    line.await();
    user.triple_and_add(words, 2, user.stream);
    EXPECT_THAT(read(words, user.stream), Each(14U));
    OK(cuMemUnmap(words, kPage));
    OK(cuMemRelease(pages));
    OK(cuMemAddressFree(words, kPage));
  });
  Peer stranger([](const Line& line) {
    setenv("CTXBROKER_NAME", "other", 1);
    const Client client;
    CUmemGenericAllocationHandle pages = 0;
    EXPECT_EQ(
        cuMemImportFromShareableHandle(&pages, pointer_to(line.receive_descriptor()), kDescriptor),
        CUDA_ERROR_INVALID_DEVICE);
  });
  const int descriptor = maker.receive_descriptor();
  stranger.send_descriptor(descriptor);
  stranger.finish();
  importer.send_descriptor(descriptor);
  close(descriptor);
  importer.await();
  maker.notify();
  EXPECT_FALSE(maker.receive<bool>());
  maker.kill();
  importer.notify();
  importer.finish();
}

TEST_P(Peers, AGraphIsInstantiatedWhereItsKernelsAre) {
  on_two_brokers([](const Client& owner, const Client& user) {
    const CUdeviceptr words = filled(1);
    CUgraph graph = capture(owner.stream, [&] { owner.triple_and_add(words, 2, owner.stream); });
    enter(user);
    CUgraphExec executable = instantiate(graph);
    enter(owner);
    EXPECT_THAT(run_and_read(executable, words, owner.stream), Each(5U));
  });
}

TEST_P(Peers, PinnedMemoryWorksOnEveryDevice) {
  with_devices("1", "2", "2", [] {
    const Client first;
    void* const early = get(cuMemHostAlloc, kBytes, 0U);
    const Client second = client_on(1);
    enter(first);
    for (void* const pinned : {early, get(cuMemHostAlloc, 33 * kPage, 0U)}) {
      const std::span words(static_cast<std::uint32_t*>(pinned), kWords);
      std::ranges::fill(words, 1);
      enter(second);
      second.triple_and_add(get(cuMemHostGetDevicePointer, pinned, 0U), 2, second.stream);
      OK(cuStreamSynchronize(second.stream));
      EXPECT_THAT(words, Each(5U));
      OK(cuMemFreeHost(pinned));
    }
  });
}

TEST_P(Peers, MappingsOutliveBothWorkersAndKeepTheOwnerOnItsGpu) {
  on_two_brokers([](const Client& owner, const Client& user) {
    const CUdeviceptr words = filled_pages(1);
    enter(user);
    OK(cuCtxEnablePeerAccess(owner.context, 0));
    for (const BrokerStatus& broker : list_brokers()) restart_broker(broker);
    const BrokerStatus broker = broker_named("default");
    EXPECT_TRUE(throws(ErrorCode::kNotSupported, "memory that another broker maps",
                       [&] { suspend_client(broker, broker.clients.at(0)); }));
    user.triple_and_add(words, 2, user.stream);
    OK(cuStreamSynchronize(user.stream));
    EXPECT_THAT(read(words, owner.stream), Each(5U));
  });
}

TEST_P(Peers, AreNoneWhereTheGpusOrTheJobCannotBeAndCopiesGoThroughTheHost) {
  for (const bool swaps : {true, false}) {
    if (!swaps && on_gpu()) continue;
    with_devices(swaps ? "1" : "5", "5", swaps ? "5" : "1", [&] {
      if (swaps) setenv("CTXBROKER_SWAP", "1", 1);
      const Client owner;
      const CUdeviceptr source = filled(7);
      const Client user = client_on(4);
      EXPECT_EQ(get(cuDeviceCanAccessPeer, 4, 0), 0);
      EXPECT_EQ(cuCtxEnablePeerAccess(owner.context, 0), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
      const CUdeviceptr target = filled(0);
      OK(cuMemcpyDtoDAsync(target, source, kBytes, user.stream));
      EXPECT_THAT(read(target, user.stream), Each(7U));
    });
  }
}

struct Handles {
  CUipcMemHandle memory;
  CUipcEventHandle event;
};

TEST_P(Peers, IpcHandlesOpenOnAnotherBrokerAndOutliveTheirMaker) {
  Peer maker([](const Line& line) {
    const Client client;
    const CUdeviceptr words = filled(1);
    CUevent event = get(cuEventCreate, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
    Gate gate(client, client.stream);
    client.triple_and_add(words, 2, client.stream);
    OK(cuEventRecord(event, client.stream));
    line.send(Handles{get(cuIpcGetMemHandle, words), get(cuIpcGetEventHandle, event)});
    line.await();
    gate.open();
    line.await();
    OK(cuEventSynchronize(event));
    EXPECT_THAT(read(words, nullptr), Each(16U));
    line.send(testing::Test::HasFailure());
    line.await();
  });
  Peer user([](const Line& line) {
    setenv("CTXBROKER_NAME", "other", 1);
    const Client client;
    const auto handles = line.receive<Handles>();
    const CUdeviceptr words = get(cuIpcOpenMemHandle, handles.memory, 1U);
    CUevent event = get(cuIpcOpenEventHandle, handles.event);
    OK(cuStreamWaitEvent(client.stream, event, 0));
    client.dawdle(client.stream);
    client.triple_and_add(words, 1, client.stream);
    EXPECT_EQ(cuStreamQuery(client.stream), CUDA_ERROR_NOT_READY);
    OK(cuEventRecord(event, client.stream));
    line.notify();
    line.await();
    client.triple_and_add(words, 0, client.stream);
    EXPECT_THAT(read(words, client.stream), Each(48U));
    OK(cuIpcCloseMemHandle(words));
  });
  user.send(maker.receive<Handles>());
  user.await();
  maker.notify();
  maker.notify();
  EXPECT_FALSE(maker.receive<bool>());
  maker.kill();
  user.notify();
  user.finish();
  EXPECT_EQ(brokers().size(), 2U);
}

TEST_P(Peers, AKernelKeepsItsMemoryWhenTheOwnersBrokerDies) {
  on_two_brokers([](const Client& owner, const Client& user) {
    const CUdeviceptr words = filled_pages(1);
    enter(user);
    OK(cuCtxEnablePeerAccess(owner.context, 0));
    const CUdeviceptr result = filled(0);
    Gate gate(user, user.stream);
    user.triple_and_add(words, 2, user.stream);
    OK(cuMemcpyDtoDAsync(result, words, kBytes, user.stream));
    kill(broker_named("default").pid, SIGKILL);
    EXPECT_TRUE(eventually([&] { return cuStreamQuery(owner.stream) != CUDA_SUCCESS; }));
    gate.open();
    EXPECT_THAT(read(result, user.stream), Each(5U));
  });
}

TEST_P(Peers, TheOwnerAllocatesOnWhenItsPeersBrokerHasDied) {
  on_two_brokers([](const Client& owner, const Client& user) {
    enter(user);
    OK(cuCtxEnablePeerAccess(owner.context, 0));
    kill(broker_named("default-1").pid, SIGKILL);
    EXPECT_TRUE(eventually([&] { return cuStreamQuery(user.stream) != CUDA_SUCCESS; }));
    enter(owner);
    EXPECT_THAT(read(filled_pages(3), owner.stream), Each(3U));
    OK(cuMemFreeHost(get(cuMemHostAlloc, kBytes, 0U)));
  });
}

// Of so many ranges, some would meet if each broker picked its own.
TEST_P(Peers, TheRangesOfDifferentBrokersNeverMeet) {
  constexpr std::size_t kRange = std::size_t{kSanitized ? 4 : 64} << 30;
  using Ranges = std::array<CUdeviceptr, 24>;
  std::array<std::optional<Peer>, 2> processes;
  std::vector<CUdeviceptr> all;
  for (const int index : {0, 1}) {
    processes.at(index).emplace([=](const Line& line) {
      setenv("CTXBROKER_NAME", index == 0 ? "one" : "other", 1);
      OK(cuInit(0));
      Ranges ranges;
      for (CUdeviceptr& range : ranges) range = get(cuMemAddressReserve, kRange, 0UL, 0ULL, 0ULL);
      line.send(ranges);
      line.await();
    });
    std::ranges::copy(processes.at(index).value().receive<Ranges>(), std::back_inserter(all));
  }
  std::ranges::sort(all);
  for (std::size_t i = 1; i < all.size(); ++i) EXPECT_GE(all[i] - all[i - 1], kRange);
  for (std::optional<Peer>& process : processes) process.value().kill();
}

}  // namespace
}  // namespace ctxbroker::test
