// Managed memory, registered memory, and pools that are on the host or shared.
#include <linux/capability.h>
#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include <cstring>
#include <set>
#include <span>
#include <thread>

#include "tests/clientlib/cuda/devices.hpp"
#include "tests/clientlib/cuda/graph/support.hpp"
#include "tests/support/own_sockets.hpp"

namespace ctxbroker::test {
namespace {

class HostMemory : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(HostMemory);

constexpr std::size_t kPage = 4096;

std::span<std::uint32_t> words_at(CUdeviceptr address) {
  return {reinterpret_cast<std::uint32_t*>(address), kWords};
}

Words seen_at(CUdeviceptr address) { return {words_at(address).begin(), words_at(address).end()}; }

CUdeviceptr mapping(std::size_t size, int flags = MAP_PRIVATE) {
  return address_of(mmap(nullptr, size, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0));
}

template <class T>
T attribute_of(CUdeviceptr address, CUpointer_attribute attribute) {
  T value{};
  OK(cuPointerGetAttribute(&value, attribute, address));
  return value;
}

/// Expects the host and a kernel to see each other's writes.
void expect_shared_with_kernels(const Client& client, CUdeviceptr words) {
  std::ranges::fill(words_at(words), 1);
  client.triple_and_add(words, 2, client.stream);
  OK(cuStreamSynchronize(client.stream));
  EXPECT_THAT(seen_at(words), Each(5U));
}

CLIENT_TEST(HostMemory, ManagedMemoryIsTheHostsAndTheDevicesAtOnce) {
  const CUdeviceptr words = get(cuMemAllocManaged, kBytes, CU_MEM_ATTACH_GLOBAL);
  expect_shared_with_kernels(client, words);
  EXPECT_EQ(attribute_of<unsigned>(words, CU_POINTER_ATTRIBUTE_IS_MANAGED), 1U);
  EXPECT_EQ(attribute_of<unsigned>(words, CU_POINTER_ATTRIBUTE_MEMORY_TYPE), CU_MEMORYTYPE_DEVICE);
  EXPECT_EQ(attribute_of<CUdeviceptr>(words, CU_POINTER_ATTRIBUTE_HOST_POINTER), words);

  const CUdeviceptr copy = get(cuMemAllocManaged, kBytes, CU_MEM_ATTACH_HOST);
  Gate gate(client, client.stream);
  OK(cuMemcpyAsync(copy, words, kBytes, client.stream));
  EXPECT_THAT(read(filled(3), client.other_stream), Each(3U));
  gate.open();
  OK(cuMemFree(words));
  EXPECT_THAT(seen_at(copy), Each(5U));
}

CLIENT_TEST(HostMemory, RowsOfManagedMemoryAreCopiedInTheStreamsOrder) {
  const CUdeviceptr from = get(cuMemAllocManaged, kBytes, CU_MEM_ATTACH_GLOBAL);
  const CUdeviceptr to = get(cuMemAllocManaged, kBytes, CU_MEM_ATTACH_GLOBAL);
  std::ranges::fill(words_at(from), 1);
  std::ranges::fill(words_at(to), 0);
  CUDA_MEMCPY3D rows = flat_copy(to, from, 4);
  rows.Height = 2;
  rows.srcPitch = rows.dstPitch = 8;
  Gate gate(client, client.stream);
  client.triple_and_add(from, 2, client.stream);
  OK(cuMemcpy3DAsync(&rows, client.stream));
  EXPECT_THAT(read(filled(3), client.other_stream), Each(3U));
  gate.open();
  OK(cuStreamSynchronize(client.stream));
  EXPECT_THAT(Words(words_at(to).begin(), words_at(to).begin() + 4), ElementsAre(5, 0, 5, 0));
}

CLIENT_TEST(HostMemory, PrefetchingAndAttachingFollowTheLegacyStream) {
  CUdeviceptr words = get(cuMemAllocManaged, kBytes, CU_MEM_ATTACH_GLOBAL);
  std::size_t size = kBytes;
  CUstream blocking = get(cuStreamCreate, 0U);
  const std::array<std::function<CUresult()>, 3> calls{
      [&] { return cuMemPrefetchAsync(words, size, {CU_MEM_LOCATION_TYPE_HOST}, 0, blocking); },
      [&] { return cuStreamAttachMemAsync(blocking, words, 0, CU_MEM_ATTACH_HOST); },
      [&] { return cuMemDiscardBatchAsync(&words, &size, 1, 0, blocking); }};
  for (const auto& call : calls) {
    client.dawdle(nullptr);
    OK(call());
    OK(cuStreamSynchronize(blocking));
    EXPECT_EQ(cuStreamQuery(nullptr), CUDA_SUCCESS);
  }
}

CLIENT_TEST(HostMemory, AdviceHoldsOnlyWhereEveryPageHasIt) {
  const CUdeviceptr block = get(cuMemAllocManaged, 5 * kPage, CU_MEM_ATTACH_GLOBAL);
  const CUdeviceptr pages = block + (kPage - block % kPage);
  const CUmemLocation gpu{CU_MEM_LOCATION_TYPE_DEVICE, 0};
  const auto ask = [&](CUmem_range_attribute attribute, std::size_t first, std::size_t count) {
    int value = 99;
    OK(cuMemRangeGetAttribute(&value, sizeof value, attribute, pages + first * kPage,
                              count * kPage));
    return value;
  };
  OK(cuMemAdvise(pages, 3 * kPage, CU_MEM_ADVISE_SET_READ_MOSTLY, gpu));
  OK(cuMemAdvise(pages + kPage + 8, 8, CU_MEM_ADVISE_UNSET_READ_MOSTLY, gpu));
  OK(cuMemAdvise(pages, 2 * kPage, CU_MEM_ADVISE_SET_ACCESSED_BY, gpu));
  OK(cuMemPrefetchAsync(pages, kPage, {CU_MEM_LOCATION_TYPE_HOST}, 0, client.stream));
  for (const std::size_t page : {0, 1, 2, 3})
    EXPECT_EQ(ask(CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, page, 1), page % 2 == 0) << page;
  EXPECT_EQ(ask(CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, 0, 3), 0);
  EXPECT_EQ(ask(CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY, 0, 2), 0);
  EXPECT_EQ(ask(CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY, 0, 3), CU_DEVICE_INVALID);
  EXPECT_EQ(ask(CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION, 0, 1), CU_DEVICE_CPU);
  EXPECT_EQ(ask(CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION, 0, 2), CU_DEVICE_INVALID);
}

CLIENT_TEST(HostMemory, KernelsCopiesAndGraphsUseRegisteredMemory) {
  const CUdeviceptr pages = mapping(3 * kPage);
  const CUdeviceptr words = pages + kPage - 8;
  words_at(pages)[0] = 77;
  OK(cuMemHostRegister(pointer_to(pages), 3 * kPage, 0));
  EXPECT_EQ(words_at(pages)[0], 77U);
  expect_shared_with_kernels(client, words);

  const CUdeviceptr view = get(cuMemHostGetDevicePointer, pointer_to(words), 0U);
  EXPECT_EQ(attribute_of<CUdeviceptr>(words, CU_POINTER_ATTRIBUTE_DEVICE_POINTER), view);
  CUgraphExec graph =
      instantiate(capture(client.stream, [&] { client.triple_and_add(words, 1, client.stream); }));
  const CUdeviceptr on_device = filled(0);
  Gate gate(client, client.stream);
  OK(cuMemcpyHtoDAsync(on_device, pointer_to(words), kBytes, client.stream));
  OK(cuMemsetD32Async(words, 0, kWords, client.stream));
  OK(cuGraphLaunch(graph, client.stream));
  client.triple_and_add(view, 1, client.stream);
  std::ranges::fill(words_at(words), 6);
  gate.open();
  OK(cuMemHostUnregister(pointer_to(pages)));
  EXPECT_THAT(seen_at(words), Each(4U));
  EXPECT_THAT(read(on_device, client.stream), Each(6U));

  // The program's pages are its own again, and the view's are kept for the next registration.
  std::ranges::fill(words_at(view), 0);
  EXPECT_THAT(seen_at(words), Each(4U));
}

CLIENT_TEST(HostMemory, NumbersThatLookLikeARegisteredAddressReachTheKernelUnchanged) {
  for (const std::size_t size : {kPage, 1500 * kPage}) {
    const CUdeviceptr pages = mapping(size);
    OK(cuMemHostRegister(pointer_to(pages), size, 0));
    const CUdeviceptr address = pages + size - 4;
    auto low = static_cast<std::uint32_t>(address);
    auto high = static_cast<std::uint32_t>(address >> 32);
    std::array padded{address, filled(0)};
    std::array<void*, 3> arguments{&low, &high, padded.data()};
    OK(cuLaunchKernel(client.function("report_numbers"), 1, 1, 1, 1, 1, 1, 0, client.stream,
                      arguments.data(), nullptr));
    EXPECT_THAT(read(padded[1], client.stream, 3), ElementsAre(low, high, low));
  }
}

CLIENT_TEST(HostMemory, AGraphFollowsMemoryThatIsRegisteredAgain) {
  constexpr std::size_t kSize = 8 << 20;
  const CUdeviceptr words = mapping(kSize);
  const CUdeviceptr source = filled(7);
  OK(cuMemHostRegister(pointer_to(words), kPage, 0));
  CUgraphExec graph = instantiate(capture(client.stream, [&] {
    OK(cuMemcpyDtoHAsync(pointer_to(words), source, kBytes, client.stream));
    client.triple_and_add(words, 1, client.stream);
    OK(cuMemsetD32Async(words + kBytes, 9, kWords, client.stream));
    const CUdeviceptr view = get(cuMemHostGetDevicePointer, pointer_to(words + 2 * kBytes), 0U);
    OK(cuMemsetD32Async(view, 1, kWords, client.stream));
    client.triple_and_add(view, 2, client.stream);
    OK(cuMemcpyDtoDAsync(view + kBytes, source, kBytes, client.stream));
    OK(cuStreamWriteValue32(client.stream, view + 2 * kBytes, 3, 0));
  }));
  for (const std::size_t size : {kSize, kPage, kSize}) {
    OK(cuMemHostUnregister(pointer_to(words)));
    const CUdeviceptr other = address_of(get(cuMemAllocHost, 2 * kPage));
    std::memset(pointer_to(other), 0, 2 * kPage);
    std::memset(pointer_to(words), 0, kPage);
    OK(cuMemHostRegister(pointer_to(words), size, 0));
    OK(cuGraphLaunch(graph, client.stream));
    OK(cuStreamSynchronize(client.stream));
    EXPECT_THAT(seen_at(words), Each(22U));
    EXPECT_THAT(seen_at(words + kBytes), Each(9U));
    EXPECT_THAT(seen_at(words + 2 * kBytes), Each(5U));
    EXPECT_THAT(seen_at(words + 3 * kBytes), Each(7U));
    EXPECT_EQ(seen_at(words + 4 * kBytes)[0], 3U);
    EXPECT_THAT(seen_at(other), Each(0U));
  }
}

TEST_P(HostMemory, RegisteringManyRangesInTurnKeepsLittlePinned) {
  use_own_sockets();
  in_client([](const Client&) {
    constexpr std::size_t kStride = 16 << 20;
    const auto pinned = [] { return list_brokers().at(0).clients.at(0).pinned_bytes; };
    const std::size_t before = pinned();
    const CUdeviceptr pages = mapping(16 * kStride);
    for (CUdeviceptr next = pages; next < pages + 16 * kStride; next += kStride) {
      OK(cuMemHostRegister(pointer_to(next), kStride, 0));
      OK(cuMemHostUnregister(pointer_to(next)));
    }
    EXPECT_TRUE(eventually([&] { return pinned() <= before + (128 << 20); }));
  });
}

class HostMemoryBesideAKernel : public OwnSockets {
 protected:
  /// `pin_and_free` returns the address that the device had.
  static void expect_reuse(const std::function<CUdeviceptr()>& pin_and_free) {
    Peer neighbour([](const Line& line) {
      const Client client;
      line.await();
      Gate gate(client, client.stream);
      line.notify();
      line.await();
      gate.open();
      OK(cuCtxSynchronize());
    });
    in_client([&](const Client&) {
      const auto pinned = [] {
        return std::ranges::max(list_brokers().at(0).clients, {}, &ClientStatus::pinned_bytes)
            .pinned_bytes;
      };
      neighbour.notify();
      neighbour.await();
      std::set<CUdeviceptr> addresses;
      for (int round = 0; round < 4; ++round) addresses.insert(pin_and_free());
      neighbour.notify();
      ASSERT_LT(addresses.size(), 4U);
      const std::size_t kept = pinned();
      EXPECT_TRUE(eventually([&] {
        pin_and_free();
        return pinned() < kept;
      }));
    });
    neighbour.finish();
  }
};
CTXBROKER_ON_EVERY_DRIVER(HostMemoryBesideAKernel);

TEST_P(HostMemoryBesideAKernel, AllocationsReuseWhatCannotBeUnpinned) {
  expect_reuse([] {
    void* const block = get(cuMemAllocHost, 130 << 20);
    OK(cuMemFreeHost(block));
    return address_of(block);
  });
}

TEST_P(HostMemoryBesideAKernel, RegistrationsReuseWhatCannotBeUnpinned) {
  // Each range lies in two blocks, and together they are more than is kept as a matter of course.
  constexpr std::size_t kBlock = 2 << 20, kRanges = 34;
  const CUdeviceptr start = mapping((2 * kRanges + 1) * kBlock) / kBlock * kBlock + kBlock;
  expect_reuse([&] {
    CUdeviceptr address = 0;
    for (std::size_t i = 0; i < kRanges; ++i) {
      void* const range = pointer_to(start + (2 * i + 1) * kBlock - kPage);
      OK(cuMemHostRegister(range, 2 * kPage, CU_MEMHOSTREGISTER_DEVICEMAP));
      address = get(cuMemHostGetDevicePointer, range, 0U);
      OK(cuMemHostUnregister(range));
    }
    return address;
  });
}

TEST_P(HostMemory, RegisteringWarnsOfPagesThatARingHasPinned) {
  io_uring_params parameters{};
  const auto ring = static_cast<int>(syscall(SYS_io_uring_setup, 1, &parameters));
  if (ring < 0) GTEST_SKIP() << "this machine does not allow io_uring";
  close(ring);
  in_client([](const Client& client) {
    // Linux may not count the pinned pages of a ring whose maker has this capability.
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
    std::array<__user_cap_data_struct, 2> capabilities{};
    ASSERT_EQ(syscall(SYS_capget, &header, capabilities.data()), 0);
    capabilities[0].effective &= ~(1U << CAP_IPC_LOCK);
    ASSERT_EQ(syscall(SYS_capset, &header, capabilities.data()), 0);
    io_uring_params own{};
    const iovec buffer{pointer_to(mapping(kPage)), kPage};
    ASSERT_EQ(syscall(SYS_io_uring_register, syscall(SYS_io_uring_setup, 1, &own),
                      IORING_REGISTER_BUFFERS, &buffer, 1),
              0);
    testing::internal::CaptureStderr();
    OK(cuMemHostRegister(buffer.iov_base, kPage, 0));
    EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("register it with CUDA first"));
    expect_shared_with_kernels(client, address_of(buffer.iov_base));
  });
}

TEST_P(HostMemory, ForkedWorkersRegisterTheSameAddresses) {
  const CUdeviceptr words = mapping(kPage);
  const auto work = [&](const Line& line) {
    const Client client;
    OK(cuMemHostRegister(pointer_to(words), kPage, 0));
    expect_shared_with_kernels(client, words);
    line.notify();
    line.await();
    EXPECT_THAT(seen_at(words), Each(5U));
  };
  Peer first(work);
  first.await();
  Peer second(work);
  second.await();
  for (Peer* const peer : {&first, &second}) {
    peer->notify();
    peer->finish();
  }
}

CLIENT_TEST(HostMemory, AForkedChildHasItsOwnCopyOfRegisteredMemory) {
  const CUdeviceptr words = mapping(kPage);
  OK(cuMemHostRegister(pointer_to(words), kPage, 0));
  std::ranges::fill(words_at(words), 8);
  Peer child([&](const Line& line) {
    line.await();
    EXPECT_THAT(seen_at(words), Each(8U));
    std::ranges::fill(words_at(words), 9);
  });
  expect_shared_with_kernels(client, words);
  child.notify();
  child.finish();
  EXPECT_THAT(seen_at(words), Each(5U));
}

CLIENT_TEST(HostMemory, UnregisteringLeavesALaterMappingAlone) {
  const CUdeviceptr words = mapping(kPage);
  OK(cuMemHostRegister(pointer_to(words), kPage, 0));
  ASSERT_NE(mmap(pointer_to(words), kPage, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
            MAP_FAILED);
  std::ranges::fill(words_at(words), 3);
  OK(cuMemHostUnregister(pointer_to(words)));
  EXPECT_THAT(seen_at(words), Each(3U));
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // They replace malloc.
CLIENT_TEST(HostMemory, ALargeBlockOfMallocNeedsNoAlignment) {
  constexpr std::size_t kSize = (64 << 20) + 64;
  for (void* const block : {std::malloc(kSize), std::aligned_alloc(64, kSize)}) {
    OK(cuMemHostRegister(block, kSize, 0));
    expect_shared_with_kernels(client, address_of(block) + kSize - kBytes);
    OK(cuMemHostUnregister(block));
    std::free(block);
  }
}
#endif

CLIENT_TEST(HostMemory, WhatCannotBeReplacedIsStillCopiedAndNamed) {
  for (const auto& [words, size, cause] :
       {std::tuple(mapping(kPage, MAP_SHARED), kPage, "not private"),
        {mapping(kPage) + 64, kBytes, "first or last page"}}) {
    testing::internal::CaptureStderr();
    OK(cuMemHostRegister(pointer_to(words), size, 0));
    EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr(cause));
    OK(cuMemcpyDtoH(pointer_to(words), filled(4), kBytes));
    EXPECT_THAT(seen_at(words), Each(4U));
    CUdeviceptr view = 0;
    EXPECT_EQ(cuMemHostGetDevicePointer(&view, pointer_to(words), 0), CUDA_ERROR_NOT_SUPPORTED);
  }
}

TEST_P(HostMemory, APoolMakesNoSynchronizationWaitForAnotherThreadsCall) {
  use_own_sockets();
  in_client([](const Client& client) {
    Gate gate(client, client.other_stream);
    OK(cuMemFreeAsync(get(cuMemAllocAsync, kBytes, client.stream), client.stream));
    OK(cuStreamSynchronize(client.stream));
    const std::jthread loader([&] {
      OK(cuCtxSetCurrent(client.context));
      OK(cuFuncLoad(get(cuModuleGetFunction, get(cuModuleLoadData, image().data()), "count_up")));
    });
    EXPECT_TRUE(eventually([] { return !list_brokers().at(0).clients.at(0).waiting_for.empty(); }));
    OK(cuStreamSynchronize(client.stream));
    gate.open();
  });
}

CLIENT_TEST(HostMemory, PoolsGiveHostAndManagedMemory) {
  for (const CUmemAllocationType type :
       {CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_ALLOCATION_TYPE_MANAGED}) {
    const CUmemPoolProps properties{.allocType = type,
                                    .location = {CU_MEM_LOCATION_TYPE_HOST_NUMA}};
    CUmemoryPool pool = get(cuMemPoolCreate, &properties);
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 0},
                                 CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    OK(cuMemPoolSetAccess(pool, &access, 1));
    const CUdeviceptr words = get(cuMemAllocFromPoolAsync, kBytes, pool, client.stream);
    OK(cuStreamSynchronize(client.stream));
    expect_shared_with_kernels(client, words);
    EXPECT_EQ(attribute_of<unsigned>(words, CU_POINTER_ATTRIBUTE_IS_MANAGED),
              type == CU_MEM_ALLOCATION_TYPE_MANAGED);
    client.dawdle(client.stream);
    client.triple_and_add(words, 1, client.stream);
    OK(cuMemFreeAsync(words, client.stream));
    OK(cuMemPoolDestroy(pool));

    const CUdeviceptr next = address_of(get(cuMemAllocHost, 32 << 20));
    std::ranges::fill(words_at(next), 2);
    OK(cuStreamSynchronize(client.stream));
    EXPECT_THAT(seen_at(next), Each(2U));
  }
}

TEST_P(HostMemory, AnotherProcessOpensAPoolsAllocation) {
  constexpr auto kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  Peer importer([](const Line& line) {
    const Client client;
    CUmemoryPool pool = get(cuMemPoolImportFromShareableHandle,
                            pointer_to(line.receive_descriptor()), kDescriptor, 0ULL);
    auto exported = line.receive<CUmemPoolPtrExportData>();
    const CUdeviceptr words = get(cuMemPoolImportPointer, pool, &exported);
    client.triple_and_add(words, 2, client.stream);
    OK(cuMemFreeAsync(words, client.stream));
    OK(cuStreamSynchronize(client.stream));
    line.notify();
  });
  in_client([&](const Client& client) {
    const CUmemPoolProps properties{
        CU_MEM_ALLOCATION_TYPE_PINNED, kDescriptor, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUmemoryPool pool = get(cuMemPoolCreate, &properties);
    std::array<CUdeviceptr, 2> blocks{};
    for (CUdeviceptr& block : blocks) {
      block = get(cuMemAllocFromPoolAsync, kBytes, pool, client.stream);
      OK(cuMemsetD32Async(block, 1, kWords, client.stream));
    }
    OK(cuStreamSynchronize(client.stream));
    int descriptor = -1;
    OK(cuMemPoolExportToShareableHandle(&descriptor, pool, kDescriptor, 0));
    importer.send_descriptor(descriptor);
    importer.send(get(cuMemPoolExportPointer, blocks[1]));
    importer.await();
    EXPECT_THAT(read(blocks[0], client.stream), Each(1U));
    EXPECT_THAT(read(blocks[1], client.stream), Each(5U));
  });
  importer.finish();
}

TEST_P(HostMemory, ServesAnotherBrokerANewWorkerAndASuspendedJob) {
  use_own_sockets();
  with_devices("1", "2", "2", [] {
    const Client client;
    const std::array blocks{get(cuMemAllocManaged, kBytes, CU_MEM_ATTACH_GLOBAL), mapping(kPage)};
    OK(cuMemHostRegister(pointer_to(blocks[1]), kPage, 0));
    enter(1);
    std::ignore = filled(0);
    for (const BrokerStatus& broker : list_brokers()) {
      restart_broker(broker);
      suspend_client(broker, broker.clients.at(0));
      resume_client(broker, broker.clients.at(0));
    }
    for (const CUdeviceptr words : blocks) {
      enter(1);
      OK(cuMemsetD32Async(words, 9, kWords, nullptr));
      OK(cuCtxSynchronize());
      EXPECT_THAT(seen_at(words), Each(9U));
      enter(0);
      expect_shared_with_kernels(client, words);
    }
  });
}

}  // namespace
}  // namespace ctxbroker::test
