// Allocation, pools, virtual memory, and memory and events shared between processes.
#include <unistd.h>

#include "tests/clientlib/cuda/client.hpp"

namespace ctxbroker::test {
namespace {

class Allocation : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(Allocation);

template <class T>
T attribute_of(CUdeviceptr address, CUpointer_attribute attribute) {
  T value{};
  OK(cuPointerGetAttribute(&value, attribute, address));
  return value;
}

CLIENT_TEST(Allocation, RecoversFromRunningOutAndDescribesPointers) {
  std::size_t available = 0;
  std::size_t total = 0;
  OK(cuMemGetInfo(&available, &total));
  EXPECT_LE(available, total);
  EXPECT_EQ(total, get(cuDeviceTotalMem, 0));
  CUdeviceptr address = 0;
  EXPECT_EQ(cuMemAlloc(&address, total + kPage), CUDA_ERROR_OUT_OF_MEMORY);
  const CUdeviceptr words = filled(4);
  EXPECT_THAT(read(words, client.stream), Each(4U));
  EXPECT_EQ(words % 256, 0U);

  std::size_t pitch = 0;
  OK(cuMemAllocPitch(&address, &pitch, 700, 3, 4));
  EXPECT_EQ(pitch, 1024U);
  EXPECT_NE(attribute_of<std::uint64_t>(words, CU_POINTER_ATTRIBUTE_BUFFER_ID),
            attribute_of<std::uint64_t>(address, CU_POINTER_ATTRIBUTE_BUFFER_ID));

  void* const pinned =
      get(cuMemHostAlloc, kBytes, CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE);
  EXPECT_NE(get(cuMemHostGetFlags, pinned) & CU_MEMHOSTALLOC_DEVICEMAP, 0U);
  EXPECT_EQ(get(cuMemHostGetDevicePointer, pinned, 0U), address_of(pinned));

  // The runtime asks in this way, and takes a type of 0 for ordinary memory.
  CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                      CU_POINTER_ATTRIBUTE_CONTEXT};
  unsigned type = 9;
  CUcontext owner = nullptr;
  void* results[] = {&type, &owner};
  OK(cuPointerGetAttributes(2, attributes, results, words + 5));
  EXPECT_EQ(type, unsigned{CU_MEMORYTYPE_DEVICE});
  EXPECT_EQ(owner, client.context);
  OK(cuPointerGetAttributes(2, attributes, results, address_of(&type)));
  EXPECT_EQ(type, 0U);
  EXPECT_EQ(owner, nullptr);
}

std::uint64_t counter_of(CUmemoryPool pool, CUmemPool_attribute attribute) {
  std::uint64_t value = 0;
  OK(cuMemPoolGetAttribute(pool, attribute, &value));
  return value;
}

CLIENT_TEST(Allocation, PoolsCountTheirMemoryAndKeepStreamOrder) {
  EXPECT_EQ(get(cuDeviceGetAttribute, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 0), 1);
  CUmemoryPool default_pool = get(cuDeviceGetDefaultMemPool, 0);
  CUmemoryPool pool = get(cuMemPoolCreate, &kPool);
  EXPECT_EQ(get(cuDeviceGetMemPool, 0), default_pool);
  OK(cuDeviceSetMemPool(0, pool));
  std::uint64_t value = UINT64_MAX;
  OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &value));
  EXPECT_EQ(counter_of(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD), UINT64_MAX);
  CUmemLocation location = kDeviceZero;
  EXPECT_EQ(get(cuMemPoolGetAccess, pool, &location), CU_MEM_ACCESS_FLAGS_PROT_READWRITE);

  const CUdeviceptr result = filled(0);
  const CUdeviceptr first = get(cuMemAllocAsync, kPage, client.stream);
  EXPECT_EQ(attribute_of<CUmemoryPool>(first, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE), pool);
  EXPECT_EQ(counter_of(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), kPage);
  EXPECT_GE(counter_of(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), kPage);
  OK(cuMemsetD32Async(first, 1, kWords, client.stream));
  client.dawdle(client.stream);
  OK(cuMemcpyDtoDAsync(result, first, kBytes, client.stream));
  OK(cuMemFreeAsync(first, client.stream));
  // Another stream must not get the block while the first still reads it.
  const CUdeviceptr second = get(cuMemAllocAsync, kPage, client.other_stream);
  OK(cuMemsetD32Async(second, 2, kWords, client.other_stream));
  OK(cuMemFreeAsync(second, client.other_stream));
  EXPECT_THAT(read(result, client.stream), Each(1U));

  OK(cuCtxSynchronize());
  EXPECT_EQ(counter_of(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), 0U);
  EXPECT_GE(counter_of(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), kPage);
  value = 0;
  OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, &value));
  EXPECT_EQ(counter_of(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), 0U);
  OK(cuMemPoolTrimTo(pool, 0));
  EXPECT_EQ(counter_of(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 0U);

  const CUdeviceptr survivor = get(cuMemAllocFromPoolAsync, kBytes, pool, client.stream);
  OK(cuMemPoolDestroy(pool));
  EXPECT_EQ(get(cuDeviceGetMemPool, 0), default_pool);
  OK(cuMemsetD32Async(survivor, 3, kWords, client.stream));
  EXPECT_THAT(read(survivor, client.stream), Each(3U));
  OK(cuMemFreeAsync(survivor, client.stream));
}

CUdeviceptr reserve(std::size_t bytes, std::size_t alignment = 0) {
  return get(cuMemAddressReserve, bytes, alignment, CUdeviceptr{0}, 0ULL);
}

CLIENT_TEST(Allocation, VirtualMemoryGrowsAliasesAndMoves) {
  EXPECT_EQ(get(cuMemGetAllocationGranularity, &kPhysical, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
            kPage);
  // As PyTorch's expandable segments do: more addresses than the device has memory.
  const std::size_t span = (get(cuDeviceTotalMem, 0) / kPage * 9 / 8) * kPage;
  const CUdeviceptr range = reserve(span);
  const CUdeviceptr last_page = range + span - kPage;
  EXPECT_EQ(reserve(kPage, 32 * kPage) % (32 * kPage), 0U);
  const auto first = get(cuMemCreate, kPage, &kPhysical, 0ULL);
  const auto second = get(cuMemCreate, kPage, &kPhysical, 0ULL);
  EXPECT_EQ(get(cuMemGetAllocationPropertiesFromHandle, first).location.type,
            CU_MEM_LOCATION_TYPE_DEVICE);

  OK(cuMemMap(range, kPage, 0, first, 0));
  EXPECT_EQ(get(cuMemGetAccess, &kDeviceZero, range), CU_MEM_ACCESS_FLAGS_PROT_NONE);
  OK(cuMemSetAccess(range, kPage, &kReadWrite, 1));
  EXPECT_EQ(get(cuMemGetAccess, &kDeviceZero, range), CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  map_page(range + kPage, second);
  const CUdeviceptr seam = range + kPage - kBytes / 2;
  OK(cuMemsetD32Async(seam, 1, kWords, client.stream));
  client.triple_and_add(seam, 1, client.stream);
  EXPECT_THAT(read(seam, client.stream), Each(4U));
  EXPECT_THAT(read(map_page(last_page, second), client.stream, kWords / 2), Each(4U));

  // A mapping keeps the memory after its handle is released, and can give the handle back.
  OK(cuMemRelease(second));
  const auto again = get(cuMemRetainAllocationHandle, pointer_to(last_page + 8));
  EXPECT_EQ(again, second);
  OK(cuMemUnmap(range, 2 * kPage));
  OK(cuMemUnmap(last_page, kPage));
  EXPECT_THAT(read(map_page(range, again), client.stream, kWords / 2), Each(4U));
  OK(cuMemUnmap(range, kPage));
  OK(cuMemRelease(again));
  OK(cuMemRelease(first));
  OK(cuMemAddressFree(range, span));
}

class Interprocess : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(Interprocess);

TEST_P(Interprocess, AShareableHandleOutlivesItsMaker) {
  constexpr auto kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  Peer maker([](const Line& line) {
    const Client client;
    CUmemAllocationProp shareable = kPhysical;
    shareable.requestedHandleTypes = kDescriptor;
    const auto handle = get(cuMemCreate, kPage, &shareable, 0ULL);
    const CUdeviceptr words = reserve_and_map(handle);
    OK(cuMemsetD32(words, 1, kWords));
    OK(cuCtxSynchronize());
    int descriptor = -1;
    OK(cuMemExportToShareableHandle(&descriptor, handle, kDescriptor, 0));
    line.send_descriptor(descriptor);
    close(descriptor);
    line.await();
    EXPECT_THAT(read(words, nullptr), Each(4U));
  });
  Peer user([](const Line& line) {
    const Client client;
    const int descriptor = line.receive_descriptor();
    const auto handle = get(cuMemImportFromShareableHandle, pointer_to(descriptor), kDescriptor);
    close(descriptor);
    const CUdeviceptr words = reserve_and_map(handle);
    client.triple_and_add(words, 1, nullptr);
    OK(cuCtxSynchronize());
    line.notify();
    line.await();
    client.triple_and_add(words, 2, nullptr);
    EXPECT_THAT(read(words, nullptr), Each(14U));
    OK(cuMemUnmap(words, kPage));
    OK(cuMemRelease(handle));
  });
  const int descriptor = maker.receive_descriptor();
  user.send_descriptor(descriptor);
  close(descriptor);
  user.await();
  maker.notify();
  maker.finish();
  user.notify();
  user.finish();
}

struct Handles {
  CUipcMemHandle memory;
  CUipcEventHandle event;
};

TEST_P(Interprocess, MemoryAndEventsOrderWorkAndOutliveTheirMaker) {
  Peer user([](const Line& line) {
    const Client client;
    line.notify();
    const auto handles = line.receive<Handles>();
    const CUdeviceptr words =
        get(cuIpcOpenMemHandle, handles.memory, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    CUevent event = get(cuIpcOpenEventHandle, handles.event);
    EXPECT_EQ(cuEventQuery(event), CUDA_ERROR_NOT_READY);
    OK(cuStreamWaitEvent(client.stream, event, 0));
    client.dawdle(client.stream);
    client.triple_and_add(words, 2, client.stream);
    OK(cuEventRecord(event, client.stream));
    line.notify();

    line.await();
    OK(cuEventSynchronize(event));
    EXPECT_THAT(read(words, client.other_stream), Each(45U));
    // A second open gives the same address, and needs its own close.
    EXPECT_EQ(get(cuIpcOpenMemHandle, handles.memory, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS), words);
    OK(cuIpcCloseMemHandle(words));
    EXPECT_THAT(read(words, client.stream), Each(45U));
    OK(cuIpcCloseMemHandle(words));
    OK(cuEventDestroy(event));
    CUdeviceptr gone = 0;
    EXPECT_TRUE(eventually([&] {
      if (cuIpcOpenMemHandle(&gone, handles.memory, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) !=
          CUDA_SUCCESS)
        return true;
      OK(cuIpcCloseMemHandle(gone));
      return false;
    }));
  });
  user.await();
  Peer maker([](const Line& line) {
    const Client client;
    const CUdeviceptr words = filled(1);
    CUevent event = get(cuEventCreate, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
    const Handles handles{get(cuIpcGetMemHandle, words), get(cuIpcGetEventHandle, event)};
    Gate gate(client, client.stream);
    client.triple_and_add(words, 1, client.stream);
    OK(cuEventRecord(event, client.stream));
    line.send(handles);
    line.await();
    OK(cuStreamWaitEvent(client.other_stream, event, 0));
    gate.open();
    EXPECT_THAT(read(words, client.other_stream), Each(14U));
    // The process exits with this work still queued.
    client.dawdle(client.stream);
    client.triple_and_add(words, 3, client.stream);
    OK(cuEventRecord(event, client.stream));
  });
  user.send(maker.receive<Handles>());
  user.await();
  maker.notify();
  maker.finish();
  user.notify();
  user.finish();
}

}  // namespace
}  // namespace ctxbroker::test
