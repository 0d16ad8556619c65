// Pages of the host from cuMemCreate.
#include "tests/clientlib/cuda/graph/support.hpp"
#include "tests/support/own_sockets.hpp"

namespace ctxbroker::test {
namespace {

constexpr std::size_t kPage = 2 << 20;
constexpr CUmemLocation kHost{CU_MEM_LOCATION_TYPE_HOST_NUMA, 0};
constexpr CUmemLocation kGpu{CU_MEM_LOCATION_TYPE_DEVICE, 0};
constexpr auto kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

using HostPages = OwnSockets;
CTXBROKER_ON_EVERY_DRIVER(HostPages);

CUmemGenericAllocationHandle create(CUmemLocation location = kHost) {
  const CUmemAllocationProp properties{CU_MEM_ALLOCATION_TYPE_PINNED, kDescriptor, location};
  return get(cuMemCreate, kPage, &properties, 0ULL);
}

CUdeviceptr reserve(std::size_t pages) {
  return get(cuMemAddressReserve, pages * kPage, 0UL, 0ULL, 0ULL);
}

std::span<std::uint32_t> map(CUdeviceptr address, CUmemGenericAllocationHandle pages) {
  OK(cuMemMap(address, kPage, 0, pages, 0));
  const std::array access{CUmemAccessDesc{kHost, CU_MEM_ACCESS_FLAGS_PROT_READWRITE},
                          CUmemAccessDesc{kGpu, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}};
  OK(cuMemSetAccess(address, kPage, access.data(), access.size()));
  return {reinterpret_cast<std::uint32_t*>(address), kPage / 4};
}

// NVIDIA's driver does a copy within the host in the calling thread, which would be the broker's.
CLIENT_TEST(HostPages, NoKindOfMemoryMakesAWaitingGraphHoldUpTheBroker) {
  const auto one_of_each_kind = [] {
    const CUdeviceptr pages = reserve(1);
    map(pages, create());
    return std::array{filled(0), pages, get(cuMemAllocManaged, kBytes, CU_MEM_ATTACH_GLOBAL)};
  };
  const std::array targets = one_of_each_kind(), sources = one_of_each_kind();
  const CUdeviceptr other = filled(3);
  CUgraphExec updated = nullptr;
  for (std::uint32_t pair = 0; pair < 9; ++pair) {
    SCOPED_TRACE("pair " + std::to_string(pair));
    const CUdeviceptr to = targets[pair / 3], from = sources[pair % 3];
    CUDA_MEMCPY3D rows = flat_copy(to, from, 4);
    rows.Height = 2;
    rows.srcPitch = rows.dstPitch = 8;
    CUgraph graph = capture(client.stream, [&] {
      OK(cuMemsetD32Async(from, pair + 10, kWords, client.stream));
      OK(cuMemsetD2D32Async(to, 8, 1, 1, 2, client.stream));
      OK(cuMemsetD2D32Async(to + 4, 8, 2, 1, 2, client.stream));
      OK(cuMemcpy3DAsync(&rows, client.stream));
      OK(cuMemcpyAsync(to + 16, from, 4, client.stream));
    });
    CUgraphExecUpdateResultInfo result{};
    if (updated == nullptr || cuGraphExecUpdate(updated, graph, &result) != CUDA_SUCCESS)
      updated = instantiate(graph);
    OK(cuGraphLaunch(updated, client.stream));
    OK(cuMemsetD32Async(to, 0, kWords, client.stream));
    Gate gate(client, client.stream);
    OK(cuGraphLaunch(updated, client.stream));
    EXPECT_THAT(read(other, client.other_stream), Each(3U));
    gate.open();
    EXPECT_THAT(read(to, client.stream, 6), ElementsAre(pair + 10, 2, pair + 10, 2, pair + 10, 0));
  }
}

CLIENT_TEST(HostPages, AreSharedByTheHostAndKernelsAcrossTheirEdges) {
  const CUdeviceptr range = reserve(2);
  for (const CUdeviceptr address : {range, range + kPage}) {
    const CUmemGenericAllocationHandle pages = create();
    std::ranges::fill(map(address, pages), 2);
    OK(cuMemRelease(pages));
  }
  for (const CUmemLocation& location : {kHost, kGpu})
    EXPECT_EQ(get(cuMemGetAccess, &location, range), CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  const CUdeviceptr across = range + kPage - kBytes / 2;
  const CUdeviceptr device = filled(0);
  const auto on_host = [&] {
    OK(cuStreamSynchronize(client.stream));
    const auto* const words = reinterpret_cast<const std::uint32_t*>(across);
    return Words(words, words + kWords);
  };
  client.triple_and_add(across, 1, client.stream);
  OK(cuMemcpyAsync(device, across, kBytes, client.stream));
  EXPECT_THAT(on_host(), Each(7U));
  EXPECT_THAT(read(device, client.stream), Each(7U));
  OK(cuMemsetD32Async(across, 3, kWords, client.stream));
  EXPECT_THAT(on_host(), Each(3U));

  OK(cuCtxSynchronize());
  EXPECT_EQ(restart_broker(list_brokers().at(0)).sessions_restored, 1U);
  client.triple_and_add(across, 1, client.stream);
  EXPECT_THAT(on_host(), Each(10U));
  OK(cuMemUnmap(range, 2 * kPage));
  OK(cuMemAddressFree(range, 2 * kPage));
  EXPECT_TRUE(eventually([] { return list_brokers().at(0).clients.at(0).pinned_bytes <= kPage; }));
}

CLIENT_TEST(HostPages, TakeEachOthersPlaceAfterTheQueuedWork) {
  const CUdeviceptr range = reserve(1);
  const std::array pages{create(), create()};
  for (std::uint32_t round = 0; round < 6; ++round) {
    EXPECT_EQ(map(range, pages[round % 2])[0], round < 2 ? 0U : round < 4 ? 1U : 4U);
    client.dawdle(client.stream);
    client.triple_and_add(range, 1, client.stream);
    OK(cuMemUnmap(range, kPage));
  }
}

TEST_P(HostPages, AreSharedByADescriptorWhichMakesOneUnit) {
  Peer importer([](const Line& line) {
    const Client client;
    void* const descriptor = reinterpret_cast<void*>(std::intptr_t{line.receive_descriptor()});
    const CUdeviceptr range = reserve(1);
    map(range, get(cuMemImportFromShareableHandle, descriptor, kDescriptor));
    client.triple_and_add(range, 1, client.stream);
    OK(cuStreamSynchronize(client.stream));
    line.notify();
    line.await();
  });
  in_client([&](Client&) {
    const CUmemGenericAllocationHandle pages = create();
    const std::span<std::uint32_t> words = map(reserve(1), pages);
    words[0] = 5;
    int descriptor = -1;
    OK(cuMemExportToShareableHandle(&descriptor, pages, kDescriptor, 0));
    importer.send_descriptor(descriptor);
    importer.await();
    EXPECT_EQ(words[0], 16U);
    const BrokerReport report = report_brokers().at(0);
    suspend_client(report.status(), report.status().clients.at(0));
    const BrokerReport later = report_brokers().at(0);
    EXPECT_TRUE(later.details(later.status().clients.at(1)).suspended);
    resume_client(report.status(), report.status().clients.at(0));
    importer.notify();
  });
  importer.finish();
}

CLIENT_TEST(HostPages, DoNotShareARangeWithADevicesPages) {
  const CUdeviceptr range = reserve(2);
  OK(cuMemMap(range, kPage, 0, create(kGpu), 0));
  EXPECT_EQ(cuMemMap(range + kPage, kPage, 0, create(), 0), CUDA_ERROR_NOT_SUPPORTED);
  client.dawdle(client.stream);
  OK(cuMemUnmap(range, kPage));
  map(range + kPage, create())[0] = 1;
  EXPECT_EQ(cuMemMap(range, kPage, 0, create(kGpu), 0), CUDA_ERROR_NOT_SUPPORTED);
  EXPECT_THAT(read(range + kPage, client.stream, 1), ElementsAre(1U));
}

}  // namespace
}  // namespace ctxbroker::test
