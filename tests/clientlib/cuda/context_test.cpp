// Contexts, streams, events and host functions.
#include <thread>

#include "tests/clientlib/cuda/client.hpp"

namespace ctxbroker::test {
namespace {

class Contexts : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(Contexts);

std::pair<unsigned, bool> primary_state() {
  unsigned flags = 0;
  int active = 0;
  OK(cuDevicePrimaryCtxGetState(0, &flags, &active));
  return {flags & CU_CTX_SCHED_MASK, active != 0};
}

bool allocated(CUdeviceptr address) {
  unsigned type = 0;
  return cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) == CUDA_SUCCESS;
}

TEST_P(Contexts, ThePrimaryOneLivesUntilItsLastReleaseOrAReset) {
  in_processes(1, [](int) {
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxSetFlags(0, CU_CTX_SCHED_BLOCKING_SYNC));
    EXPECT_THAT(primary_state(), testing::Pair(CU_CTX_SCHED_BLOCKING_SYNC, false));
    CUcontext context = get(cuDevicePrimaryCtxRetain, 0);
    EXPECT_EQ(get(cuDevicePrimaryCtxRetain, 0), context);
    EXPECT_EQ(get(cuCtxGetCurrent), nullptr);
    EXPECT_THAT(primary_state(), testing::Pair(CU_CTX_SCHED_BLOCKING_SYNC, true));
    OK(cuCtxSetCurrent(context));
    CUdeviceptr words = filled(5);
    OK(cuDevicePrimaryCtxRelease(0));
    EXPECT_THAT(read(words, nullptr), Each(5U));
    OK(cuDevicePrimaryCtxRelease(0));
    EXPECT_FALSE(primary_state().second);
    EXPECT_FALSE(allocated(words));

    const Client before;
    EXPECT_EQ(before.context, context);
    words = filled(1);
    before.dawdle(before.stream);
    before.triple_and_add(words, 1, before.stream);
    OK(cuDevicePrimaryCtxReset(0));
    EXPECT_FALSE(primary_state().second);
    EXPECT_FALSE(allocated(words));

    const Client after;
    words = filled(1);
    after.triple_and_add(words, 2, after.stream);
    EXPECT_THAT(read(words, after.stream), Each(5U));
  });
}

CLIENT_TEST(Contexts, CreatedOnesStackUpInEachThreadAndOwnTheirObjects) {
  const CUdeviceptr kept = filled(3);
  CUcontext created = nullptr;
  OK(cuCtxCreate(&created, nullptr, CU_CTX_SCHED_YIELD, 0));
  EXPECT_EQ(get(cuCtxGetCurrent), created);
  EXPECT_EQ(get(cuCtxGetFlags) & CU_CTX_SCHED_MASK, unsigned{CU_CTX_SCHED_YIELD});
  EXPECT_NE(get_of(cuCtxGetId, created), get_of(cuCtxGetId, client.context));
  const CUdeviceptr lost = filled(0);
  EXPECT_EQ(get_of(cuStreamGetCtx, get(cuStreamCreate, 0U)), created);
  EXPECT_EQ(get_of(cuStreamGetCtx, nullptr), created);
  EXPECT_EQ(get_of(cuStreamGetCtx, client.stream), client.context);
  OK(cuMemcpyPeer(lost, created, kept, client.context, kBytes));
  EXPECT_THAT(read(lost, nullptr), Each(3U));

  std::jthread([&] {
    EXPECT_EQ(get(cuCtxGetCurrent), nullptr);
    OK(cuCtxPushCurrent(client.context));
    OK(cuCtxPushCurrent(created));
    EXPECT_EQ(get(cuCtxPopCurrent), created);
    EXPECT_EQ(get(cuCtxGetCurrent), client.context);
  }).join();
  EXPECT_EQ(get(cuCtxGetCurrent), created);

  OK(cuCtxDestroy(created));
  EXPECT_EQ(get(cuCtxGetCurrent), client.context);
  EXPECT_FALSE(allocated(lost));
  EXPECT_THAT(read(kept, client.stream), Each(3U));
}

CLIENT_TEST(Contexts, RememberLimitsPrioritiesAndStreamAttributes) {
  for (const auto& [limit, value] : {std::pair{CU_LIMIT_STACK_SIZE, std::size_t{1024}},
                                     {CU_LIMIT_PRINTF_FIFO_SIZE, 16 << 20},
                                     {CU_LIMIT_MALLOC_HEAP_SIZE, 16 << 20}}) {
    EXPECT_GT(get(cuCtxGetLimit, limit), 0U) << limit;
    OK(cuCtxSetLimit(limit, value));
    EXPECT_GE(get(cuCtxGetLimit, limit), value) << limit;
  }
  OK(cuCtxSetCacheConfig(CU_FUNC_CACHE_PREFER_L1));
  EXPECT_EQ(get(cuCtxGetCacheConfig), CU_FUNC_CACHE_PREFER_L1);

  int least = 1;
  int greatest = 1;
  OK(cuCtxGetStreamPriorityRange(&least, &greatest));
  ASSERT_LT(greatest, least);
  for (const int asked : {greatest - 1, greatest, least, least + 1}) {
    CUstream stream = get(cuStreamCreateWithPriority, CU_STREAM_NON_BLOCKING, asked);
    EXPECT_EQ(get_of(cuStreamGetPriority, stream), std::clamp(asked, greatest, least));
    EXPECT_EQ(get_of(cuStreamGetFlags, stream), unsigned{CU_STREAM_NON_BLOCKING});
    EXPECT_NE(get_of(cuStreamGetId, stream), get_of(cuStreamGetId, client.stream));
    EXPECT_THAT(read(filled(2), stream), Each(2U));
  }

  CUstreamAttrValue value{};
  value.syncPolicy = CU_SYNC_POLICY_YIELD;
  OK(cuStreamSetAttribute(client.stream, CU_LAUNCH_ATTRIBUTE_SYNCHRONIZATION_POLICY, &value));
  OK(cuStreamCopyAttributes(client.other_stream, client.stream));
  value = {};
  OK(cuStreamGetAttribute(client.other_stream, CU_LAUNCH_ATTRIBUTE_SYNCHRONIZATION_POLICY, &value));
  EXPECT_EQ(value.syncPolicy, CU_SYNC_POLICY_YIELD);
}

TEST_P(Contexts, SynchronizeAndFreeDoNotWaitForAnotherClient) {
  Peer quick([](const Line& line) {
    const Client client;
    const CUdeviceptr words = filled(1);
    line.notify();
    line.await();
    client.triple_and_add(words, 1, nullptr);
    OK(cuCtxSynchronize());
    EXPECT_THAT(read(words, nullptr), Each(4U));
    OK(cuMemFree(words));
    line.notify();
  });
  quick.await();
  Peer slow([](const Line& line) {
    const Client client;
    Gate gate(client, nullptr);
    line.notify();
    line.await();
    gate.open();
    OK(cuCtxSynchronize());
  });
  slow.await();
  quick.notify();
  quick.await();
  slow.notify();
  quick.finish();
  slow.finish();
}

class Streams : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(Streams);

CLIENT_TEST(Streams, QueriesSeeWhatWaitsAndWhatDoesNot) {
  const CUdeviceptr words = filled(1);
  CUstream blocking = get(cuStreamCreate, CU_STREAM_DEFAULT);
  CUevent start = get(cuEventCreate, CU_EVENT_DEFAULT);
  CUevent end = get(cuEventCreate, CU_EVENT_DEFAULT);
  CUevent everything = get(cuEventCreate, CU_EVENT_DISABLE_TIMING);
  OK(cuEventRecord(start, nullptr));
  Gate gate(client, nullptr);
  EXPECT_THAT(read(words, client.stream), Each(1U));
  client.triple_and_add(words, 1, blocking);
  OK(cuEventRecord(end, blocking));
  OK(cuCtxRecordEvent(client.context, everything));
  float milliseconds = -1;
  EXPECT_EQ(cuStreamQuery(nullptr), CUDA_ERROR_NOT_READY);
  EXPECT_EQ(cuStreamQuery(blocking), CUDA_ERROR_NOT_READY);
  EXPECT_EQ(cuEventQuery(end), CUDA_ERROR_NOT_READY);
  EXPECT_EQ(cuEventQuery(everything), CUDA_ERROR_NOT_READY);
  EXPECT_EQ(cuEventElapsedTime(&milliseconds, start, end), CUDA_ERROR_NOT_READY);

  // A wait holds on to the record that it saw, whatever becomes of the event.
  OK(cuStreamWaitEvent(client.other_stream, everything, 0));
  OK(cuEventRecord(everything, client.stream));
  OK(cuEventDestroy(everything));
  client.triple_and_add(words, 2, client.other_stream);
  EXPECT_EQ(cuStreamQuery(client.other_stream), CUDA_ERROR_NOT_READY);
  gate.open();
  EXPECT_THAT(read(words, client.other_stream), Each(14U));
  OK(cuEventSynchronize(end));
  OK(cuEventElapsedTime(&milliseconds, start, end));
  EXPECT_GT(milliseconds, 0);

  client.dawdle(client.stream);
  client.triple_and_add(words, 0, client.stream);
  OK(cuEventRecord(end, client.stream));
  OK(cuCtxWaitEvent(client.context, end));
  EXPECT_THAT(read(words, client.other_stream), Each(42U));
}

template <class Function>
Function* per_thread_form(const char* name) {
  void* function = nullptr;
  OK(cuGetProcAddress(name, &function, CUDA_VERSION, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM,
                      nullptr));
  return reinterpret_cast<Function*>(function);
}

CLIENT_TEST(Streams, EachThreadHasADefaultStreamOfItsOwn) {
  const auto fill = per_thread_form<decltype(cuMemsetD32Async)>("cuMemsetD32Async");
  const auto download = per_thread_form<decltype(cuMemcpyDtoH)>("cuMemcpyDtoH");
  const auto query = per_thread_form<decltype(cuStreamQuery)>("cuStreamQuery");
  const CUdeviceptr mine = filled(0);
  const CUdeviceptr theirs = filled(0);
  Gate gate(client, CU_STREAM_PER_THREAD);
  EXPECT_EQ(query(nullptr), CUDA_ERROR_NOT_READY);
  const auto own_id = get_of(cuStreamGetId, CU_STREAM_PER_THREAD);
  std::jthread([&] {
    OK(cuCtxSetCurrent(client.context));
    EXPECT_NE(get_of(cuStreamGetId, CU_STREAM_PER_THREAD), own_id);
    Words words(kWords);
    OK(fill(theirs, 2, kWords, nullptr));
    OK(download(words.data(), theirs, kBytes));
    EXPECT_THAT(words, Each(2U));
    // This outlives its thread.
    client.dawdle(CU_STREAM_PER_THREAD);
    client.triple_and_add(theirs, 1, CU_STREAM_PER_THREAD);
  }).join();
  OK(fill(mine, 1, kWords, nullptr));
  client.triple_and_add(mine, 1, CU_STREAM_LEGACY);
  gate.open();
  EXPECT_THAT(read(mine, CU_STREAM_PER_THREAD), Each(4U));
  OK(cuCtxSynchronize());
  EXPECT_THAT(read(theirs, nullptr), Each(7U));
}

CLIENT_TEST(Streams, AHostFunctionHoldsUpItsOwnStreamAlone) {
  struct Shared {
    std::atomic<bool> entered, may_return;
    std::atomic<CUstream> reported;
    std::atomic<int> calls;
  } shared{};
  const CUdeviceptr words = filled(1);
  const CUhostFn block = [](void* data) {
    auto& state = *static_cast<Shared*>(data);
    state.entered = true;
    (void)eventually([&] { return state.may_return.load(); });
  };
  const CUstreamCallback report = [](CUstream stream, CUresult code, void* data) {
    if (code == CUDA_SUCCESS) static_cast<Shared*>(data)->reported = stream;
  };
  client.triple_and_add(words, 1, client.stream);
  OK(cuLaunchHostFunc(client.stream, block, &shared));
  client.triple_and_add(words, 2, client.stream);
  OK(cuStreamAddCallback(client.stream, report, &shared, 0));
  ASSERT_TRUE(eventually([&] { return shared.entered.load(); }));
  EXPECT_THAT(read(words, client.other_stream), Each(4U));
  EXPECT_EQ(cuStreamQuery(client.stream), CUDA_ERROR_NOT_READY);
  EXPECT_EQ(shared.reported, nullptr);
  shared.may_return = true;
  EXPECT_THAT(read(words, client.stream), Each(14U));
  EXPECT_EQ(shared.reported, client.stream);

  // More than a stream may have unfinished, and on a stream that is gone before they have run.
  for (int i = 0; i < 1500; ++i) OK(cuLaunchHostFunc(client.stream, count_call, &shared.calls));
  OK(cuStreamDestroy(client.stream));
  OK(cuCtxSynchronize());
  EXPECT_EQ(shared.calls, 1500);
}

CLIENT_TEST(Streams, ThreadsCallAtOnce) {
  std::vector<std::jthread> threads;
  for (std::uint32_t i = 0; i < 4; ++i) {
    threads.emplace_back([&client, i] {
      OK(cuCtxSetCurrent(client.context));
      for (int round = 0; round < 25; ++round) {
        CUstream stream = get(cuStreamCreate, i % 2);
        CUevent event = get(cuEventCreate, CU_EVENT_DISABLE_TIMING);
        const CUdeviceptr words = filled(i);
        client.triple_and_add(words, 1, stream);
        OK(cuEventRecord(event, stream));
        OK(cuStreamWaitEvent(client.stream, event, 0));
        EXPECT_THAT(read(words, client.stream), Each(3 * i + 1));
        OK(cuMemFree(words));
        OK(cuEventDestroy(event));
        OK(cuStreamDestroy(stream));
      }
    });
  }
}

}  // namespace
}  // namespace ctxbroker::test
