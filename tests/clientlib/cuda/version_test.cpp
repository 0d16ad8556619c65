// Calls that came after CUDA 13.0, the driver's log, and runtimes that are too old.
#include <bit>
#include <cstring>
#include <fstream>

#include "clientlib/cuda/base/newer_calls.hpp"
#include "tests/clientlib/cuda/graph/support.hpp"

namespace ctxbroker::test {
namespace {

using testing::ContainsRegex;
using testing::Not;

class Versions : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(Versions);

CLIENT_TEST(Versions, NewerCallsForStreamsAndKernelsWork) {
  std::atomic<int> calls = 0;
  for (const unsigned mode : {0, 1})
    OK(cuLaunchHostFunc_v2(client.stream, count_call, &calls, mode));
  EXPECT_EQ(cuLaunchHostFunc_v2(client.stream, count_call, &calls, 2), CUDA_ERROR_INVALID_VALUE);
  const CUdeviceptr words = filled(0);
  CUmemcpyAttributes in_order{.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
  OK(cuMemcpyWithAttributesAsync(words, filled(5), kBytes, &in_order, client.stream));
  EXPECT_THAT(read(words, client.stream), Each(5U));
  EXPECT_EQ(calls, 2);

  CUDA_MEMCPY3D_BATCH_OP copy{.src = {CU_MEMCPY_OPERAND_TYPE_POINTER, {{filled(6)}}},
                              .dst = {CU_MEMCPY_OPERAND_TYPE_POINTER, {{words}}},
                              .extent = {kBytes / 4, 2, 2},
                              .srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
  OK(cuMemcpy3DWithAttributesAsync(&copy, 0, client.stream));
  EXPECT_THAT(read(words, client.stream), Each(6U));
  EXPECT_EQ(get_of(cuFuncGetParamCount, client.triple_and_add_function), 3U);
}

CLIENT_TEST(Versions, NewerCallsDescribeGraphs) {
  const CUdeviceptr words = filled(0);
  CUkernel kernel =
      get(cuLibraryGetKernel,
          get(cuLibraryLoadData, image().data(), nullptr, nullptr, 0U, nullptr, nullptr, 0U),
          "triple_and_add");
  TripleAndAdd arguments(words, 1);
  CUgraphNodeParams given{.type = CU_GRAPH_NODE_TYPE_KERNEL};
  given.kernel = {get(cuKernelGetFunction, kernel), 1, 1, 1, kWords, 1, 1, 0, arguments.list};
  given.kernel.ctx = client.context;
  CUgraph graph = new_graph();
  const auto fill = fill_of(words, 2);
  CUgraphNode filling = add(cuGraphAddMemsetNode, graph, {}, &fill, client.context);
  CUgraphNode tripling = get(cuGraphAddNode_v3, graph, &filling, nullptr, 1, &given);

  const auto older = get_of(cuGraphKernelNodeGetParams, tripling);
  EXPECT_EQ(std::tuple(older.func, older.kern, older.ctx),
            std::tuple(given.kernel.func, kernel, client.context));
  EXPECT_EQ(get_of(cuGraphNodeGetParams, tripling).kernel.blockDimX, kWords);
  CUgraphNodeParams changed = get_of(cuGraphNodeGetParams, filling);
  changed.memset.value = 3;
  OK(cuGraphNodeSetParams_v2(filling, &changed));
  CUgraphExec executable = instantiate(graph);
  EXPECT_THAT(run_and_read(executable, words, client.stream), Each(10U));

  EXPECT_EQ(get_of(cuGraphNodeGetContainingGraph, tripling), graph);
  EXPECT_NE(get_of(cuGraphGetId, graph), get_of(cuGraphExecGetId, executable));
  EXPECT_EQ(get_of(cuGraphNodeGetLocalId, tripling), 1U);
  EXPECT_EQ(get_of(cuGraphNodeGetToolsId, tripling),
            (std::uint64_t{get_of(cuGraphGetId, graph)} << 32) + 1);

  given.kernel.ctx = get(cuCtxCreate, nullptr, 0U, 0);
  EXPECT_EQ(cuGraphNodeSetParams_v2(tripling, &given), CUDA_ERROR_INVALID_CONTEXT);
}

CLIENT_TEST(Versions, ALaunchMayLiftItsFunctionsLimitOfSharedMemory) {
  constexpr int kSharedMemoryMode = 18;
  constexpr int kAllowNonPortable = 2;
  CUlaunchAttribute mode{.value = {.priority = kAllowNonPortable}};
  std::memcpy(&mode.id, &kSharedMemoryMode, sizeof mode.id);
  const CUdeviceptr words = filled(1);
  TripleAndAdd arguments(words, 1);
  CUlaunchConfig config{1, 1, 1, kWords, 1, 1, 50 << 10, client.stream, &mode, 0};
  EXPECT_EQ(cuLaunchKernelEx(&config, client.triple_and_add_function, arguments.list, nullptr),
            CUDA_ERROR_INVALID_VALUE);
  config.numAttrs = 1;
  const bool known = get(cuDriverGetVersion) >= 13020;
  const CUresult code =
      cuLaunchKernelEx(&config, client.triple_and_add_function, arguments.list, nullptr);
  EXPECT_EQ(code == CUDA_SUCCESS, known) << code;
  EXPECT_THAT(read(words, client.stream), Each(known ? 4U : 1U));
}

TEST_P(Versions, TheLogGivesTheCauseOfEachError) {
  in_processes(1, [&](int) {
    std::vector<std::string> messages;
    const CUlogsCallback keep = [](void* to, CUlogLevel level, char* text, std::size_t size) {
      EXPECT_EQ(level, CU_LOG_LEVEL_ERROR);
      static_cast<std::vector<std::string>*>(to)->emplace_back(text, size);
    };
    CUlogsCallbackHandle callback = nullptr;
    OK(cuLogsRegisterCallback(keep, &messages, &callback));  // PyTorch does so before cuInit.
    const Client client;
    EXPECT_EQ(cuStreamDestroy(nullptr), CUDA_ERROR_INVALID_HANDLE);
    CUlogIterator position = get(cuLogsCurrent, 0U);
    CUdeviceptr address = 0;
    EXPECT_EQ(cuMemAlloc(&address, std::size_t{1} << 50), CUDA_ERROR_OUT_OF_MEMORY);
    EXPECT_THAT(messages,
                ElementsAre(HasSubstr("cuStreamDestroy"), HasSubstr("out of device memory")));

    const auto dump = [](CUlogIterator* from, std::size_t room) {
      std::string text(room, '?');
      OK(cuLogsDumpToMemory(from, text.data(), &room, 0));
      EXPECT_EQ(text.at(room), '\0');
      return text.substr(0, room);
    };
    EXPECT_THAT(dump(&position, 25600),
                ContainsRegex(R"(^\[[0-9:.]{12}\]\[[0-9]+\]\[CUDA\]\[E\] cuMemAlloc_v2: )"));
    EXPECT_EQ(dump(&position, 25600), "");
    const std::string all = dump(nullptr, 25600);
    EXPECT_THAT(dump(nullptr, all.size()),
                AllOf(HasSubstr("cuMemAlloc"), Not(HasSubstr("cuStream"))));
    OK(cuLogsDumpToFile(nullptr, (folder() / "log").c_str(), 0));
    EXPECT_EQ((std::ostringstream() << std::ifstream(folder() / "log").rdbuf()).str(), all);

    OK(cuLogsUnregisterCallback(callback));
    for (int i = 0; i < 150; ++i) cuStreamDestroy(nullptr);
    EXPECT_EQ(messages.size(), 2U);
    EXPECT_EQ(std::ranges::count(dump(nullptr, 25600), '\n'), 100);
  });
}

TEST_P(Versions, ARuntimeBeforeCuda12IsRefusedByName) {
  constexpr auto kRuntimeTable = std::bit_cast<CUuuid>(
      std::array<std::uint8_t, 16>{0x6b, 0xd5, 0xfb, 0x6c, 0x5b, 0xf4, 0xe7, 0x4a, 0x89, 0x87, 0xd9,
                                   0x39, 0x12, 0xfd, 0x9d, 0xf9});
  // Each finds the function as its runtime does.
  for (const int version : {10020, 11080, 12000}) {
    Process runtime = Process::fork([&] {
      void* function = reinterpret_cast<void*>(cuGetExportTable);
      if (version >= 11030) OK(cuGetProcAddress("cuGetExportTable", &function, 3000, 0, nullptr));
      if (version == 11080) {  // Beside a newer one.
        using OldLookUp = CUresult (*)(const char*, void**, int, cuuint64_t);
        OK(cuGetProcAddress("cuGetProcAddress", &function, 11030, 0, nullptr));
        OK(reinterpret_cast<OldLookUp>(function)("cuGetExportTable", &function, 3000, 0));
      }
      const void* table = nullptr;
      EXPECT_EQ(reinterpret_cast<decltype(&cuGetExportTable)>(function)(&table, &kRuntimeTable),
                version >= 12000 && on_gpu() ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED);
    });
    const Outcome outcome = runtime.wait();
    EXPECT_EQ(outcome.status, 0) << outcome.out;
    EXPECT_EQ(outcome.err.find("CUDA runtime before 12.0") != std::string::npos, version < 12000);
  }
}

}  // namespace
}  // namespace ctxbroker::test
