// Code that the broker loads once, and calls that would stall the context, through the driver API.
#include <thread>

#include "driver_kernels.hpp"
#include "plain_kernels.hpp"
#include "tests/clientlib/cuda/client.hpp"
#include "tests/support/own_sockets.hpp"

namespace ctxbroker::test {
namespace {

using namespace std::chrono_literals;

class SharedCode : public OwnSockets {
 public:
  static const void* image_of(const Image& image) {
    return (options().backend == Backend::kHost ? image.host : image.cuda).data();
  }
};
CTXBROKER_ON_EVERY_DRIVER(SharedCode);

CUfunction function_in(const void* image, const char* name) {
  return get(cuModuleGetFunction, get(cuModuleLoadData, image), name);
}

CUresult launch(CUfunction function, CUstream stream, CUdeviceptr word, std::uint32_t value,
                unsigned blocks = 1, unsigned shared_bytes = 0) {
  std::array<void*, 2> arguments{&word, &value};
  return cuLaunchKernel(function, blocks, 1, 1, 1, 1, 1, shared_bytes, stream, arguments.data(),
                        nullptr);
}

/// Runs `call` on another thread beside a kernel that a copy on a third stream then ends.
void expect_no_stall_from(const Client& client, const std::function<void()>& call) {
  const CUdeviceptr words = filled(0);
  CUfunction await_word = function_in(SharedCode::image_of(plain_kernels()), "await_word");
  OK(cuMemsetD32Async(words + 12, 0, 1, client.other_stream));
  OK(cuCtxSynchronize());
  OK(launch(await_word, client.stream, words, 8000));
  const std::jthread caller([&] {
    OK(cuCtxSetCurrent(client.context));
    call();
  });
  std::this_thread::sleep_for(300ms);
  OK(cuMemsetD32Async(words, 1, 1, client.other_stream));
  OK(cuStreamSynchronize(client.other_stream));
  EXPECT_EQ(read(words, client.stream, 3), (Words{1, 1, 1}));
}

CLIENT_TEST(SharedCode, TwoUsersOfAKernelKeepTheirOwnAttributes) {
  constexpr auto kShared = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  constexpr auto kCarveout = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
  constexpr unsigned kMuch = 60 << 10;
  const void* const image = SharedCode::image_of(plain_kernels());
  CUfunction raised = function_in(image, "set_word");
  CUfunction early = function_in(image, "set_word");
  const int usual = get(cuFuncGetAttribute, kShared, raised);
  const int usual_carveout = get(cuFuncGetAttribute, kCarveout, raised);
  OK(cuFuncSetAttribute(raised, kShared, kMuch));
  OK(cuFuncSetAttribute(raised, kCarveout, 100));
  const CUdeviceptr word = filled(0);
  OK(launch(raised, client.stream, word, 1, 1, kMuch));
  for (CUfunction plain : {early, function_in(image, "set_word")}) {
    EXPECT_EQ(get(cuFuncGetAttribute, kShared, plain), usual);
    EXPECT_EQ(get(cuFuncGetAttribute, kCarveout, plain), usual_carveout);
    EXPECT_EQ(get(cuOccupancyMaxActiveBlocksPerMultiprocessor, plain, 32, kMuch), 0);
    EXPECT_EQ(launch(plain, client.stream, word, 2, 1, kMuch), CUDA_ERROR_INVALID_VALUE);
    OK(cuFuncSetAttribute(plain, kShared, 16));
  }
  EXPECT_GT(get(cuOccupancyMaxActiveBlocksPerMultiprocessor, raised, 32, kMuch), 0);
  OK(launch(raised, client.stream, word, 3, 1, kMuch));
  EXPECT_EQ(read(word, client.stream, 1), Words{3});
}

GPU_CLIENT_TEST(SharedCode, ARequiredSizeOfClustersBindsOnlyItsUserAndItsLaterLaunches) {
  if (get(cuDeviceGetAttribute, CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, 0) == 0) return;
  constexpr const char* kPtx = R"(.version 7.8
.target sm_90
.address_size 64
.visible .entry width(.param .u64 to, .param .u32 unused) {
  .reg .u64 a; .reg .u32 n;
  ld.param.u64 a, [to]; mov.u32 n, %cluster_nctaid.x; st.u32 [a], n; ret;
})";
  CUfunction bound = function_in(kPtx, "width");
  CUfunction free = function_in(kPtx, "width");
  const CUdeviceptr words = filled(0);
  for (int i = 0; i < 4; ++i) client.dawdle(client.stream);  // The next launch waits in the broker.
  OK(launch(bound, client.stream, words, 0, 3));
  OK(cuFuncSetAttribute(bound, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, 2));
  OK(cuFuncSetAttribute(bound, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT, 1));
  OK(cuFuncSetAttribute(bound, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH, 1));
  OK(launch(bound, client.stream, words + 4, 0, 4));
  OK(launch(free, client.stream, words + 8, 0, 3));
  EXPECT_EQ(read(words, client.stream, 3), (Words{1, 2, 1}));
}

GPU_CLIENT_TEST(SharedCode, CompiledPtxKeepsEvenTheVariablesThatNoKernelNames) {
  constexpr const char* kPtx = R"(.version 7.8
.target sm_75
.address_size 64
.global .align 4 .u32 hidden = 5;
.visible .const .align 4 .u32 shown = 6;
.visible .entry nothing() { ret; })";
  for (int copy = 0; copy < 2; ++copy) {
    CUmodule module = get(cuModuleLoadData, kPtx);
    for (const auto& [name, value] : {std::pair("hidden", 5U), {"shown", 6U}}) {
      CUdeviceptr address = 0;
      OK(cuModuleGetGlobal(&address, nullptr, module, name));
      EXPECT_EQ(read(address, client.stream, 1), Words{value}) << name;
      OK(cuMemsetD32(address, 99, 1));
      OK(cuCtxSynchronize());
    }
  }
}

CLIENT_TEST(SharedCode, RaisingALimitWaitsOutsideTheDriver) {
  expect_no_stall_from(client, [] { OK(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 2048)); });
  EXPECT_EQ(get(cuCtxGetLimit, CU_LIMIT_STACK_SIZE), 2048U);
}

CLIENT_TEST(SharedCode, UnloadingWaitsOutsideTheDriver) {
  CUmodule module = get(cuModuleLoadData, SharedCode::image_of(driver_kernels()));
  expect_no_stall_from(client, [&] { OK(cuModuleUnload(module)); });
}

CLIENT_TEST(SharedCode, ALargerGraphThanEverWaitsOutsideTheDriver) {
  const CUdeviceptr counter = filled(0);
  std::uint32_t milliseconds = 0;
  std::array<void*, 2> arguments{const_cast<CUdeviceptr*>(&counter), &milliseconds};
  const CUDA_KERNEL_NODE_PARAMS count{
      function_in(SharedCode::image_of(plain_kernels()), "count_slowly"),
      1,
      1,
      1,
      1,
      1,
      1,
      0,
      arguments.data()};
  CUgraph graph = get(cuGraphCreate, 0U);
  CUgraphNode last = nullptr;
  for (int i = 0; i < 5000; ++i) last = get(cuGraphAddKernelNode, graph, &last, i > 0, &count);
  CUgraphExec executable = nullptr;
  expect_no_stall_from(client, [&] {
    executable = get(cuGraphInstantiateWithFlags, graph, 0ULL);
    OK(cuGraphLaunch(executable, client.stream));
  });
  EXPECT_EQ(read(counter, client.stream, 1), Words{5000});
}

CLIENT_TEST(SharedCode, DestroyingAConditionalGraphWaitsOutsideTheDriver) {
  CUgraph graph = get(cuGraphCreate, 0U);
  CUgraphNodeParams parameters{.type = CU_GRAPH_NODE_TYPE_CONDITIONAL};
  parameters.conditional = {
      get(cuGraphConditionalHandleCreate, graph, client.context, 0U, CU_GRAPH_COND_ASSIGN_DEFAULT),
      CU_GRAPH_COND_TYPE_IF, 1, nullptr, client.context};
  std::ignore = get(cuGraphAddNode, graph, nullptr, nullptr, 0U, &parameters);
  CUgraphExec executable = get(cuGraphInstantiateWithFlags, graph, 0ULL);
  OK(cuGraphLaunch(executable, client.other_stream));
  expect_no_stall_from(client, [&] { OK(cuGraphExecDestroy(executable)); });
}

// The library has variables, so no other session's copy can serve.
TEST_P(SharedCode, WithEagerLoadingAFirstLaunchWaitsForNothing) {
  in_processes(1, [](int) {
    setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    OK(cuInit(0));
    EXPECT_EQ(get(cuModuleGetLoadingMode), CU_MODULE_EAGER_LOADING);
    const auto load = [] {
      return get(cuLibraryLoadData, image_of(driver_kernels()), nullptr, nullptr, 0U, nullptr,
                 nullptr, 0U);
    };
    CUlibrary before_context = load();
    const Client client;
    CUlibrary after_context = load();
    const CUdeviceptr words = filled(1);
    Gate gate(client, client.stream);
    for (CUlibrary library : {before_context, after_context}) {
      TripleAndAdd arguments(words, 1);
      OK(cuLaunchKernel(
          reinterpret_cast<CUfunction>(get(cuLibraryGetKernel, library, "triple_and_add")), 1, 1, 1,
          kWords, 1, 1, 0, client.other_stream, arguments.list, nullptr));
    }
    EXPECT_THAT(read(words, client.other_stream), Each(13U));
    gate.open();
  });
}

CLIENT_TEST(SharedCode, CopiesAndFillsReachAcrossThePiecesOfPinnedMemory) {
  constexpr std::size_t kCount = 18 << 20, kSize = 4 * kCount, kPitch = 3000, kWidth = 2996;
  auto* const host = static_cast<std::uint32_t*>(get(cuMemAllocHost, kSize));
  const auto pinned = reinterpret_cast<CUdeviceptr>(host);
  const CUdeviceptr device = get(cuMemAlloc, kSize);
  const auto wrong_words = [&](const auto& expected) {
    OK(cuStreamSynchronize(client.stream));
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < kCount; i += 3) wrong += host[i] != expected(i) ? 1 : 0;
    return wrong;
  };
  const auto in_box = [](std::size_t i) {
    return 4 * i / kPitch < kSize / kPitch && 4 * i % kPitch < kWidth;
  };
  for (std::size_t i = 0; i < kCount; i += 3) host[i] = static_cast<std::uint32_t>(i);
  OK(cuMemcpyAsync(device, pinned, kSize, client.stream));
  OK(cuMemsetD2D32Async(pinned, kPitch, 1, kWidth / 4, kSize / kPitch, client.stream));
  EXPECT_EQ(wrong_words([&](std::size_t i) { return in_box(i) ? 1 : i; }), 0U);

  OK(cuStreamBeginCapture(client.stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  OK(cuMemsetD32Async(pinned, 2, kCount, client.stream));
  const CUDA_MEMCPY2D box{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                          .srcDevice = device,
                          .srcPitch = kPitch,
                          .dstMemoryType = CU_MEMORYTYPE_HOST,
                          .dstHost = host,
                          .dstPitch = kPitch,
                          .WidthInBytes = kWidth,
                          .Height = kSize / kPitch};
  OK(cuMemcpy2DAsync(&box, client.stream));
  CUgraph graph = get_of(cuStreamEndCapture, client.stream);
  OK(cuGraphLaunch(get(cuGraphInstantiateWithFlags, graph, 0ULL), client.stream));
  EXPECT_EQ(wrong_words([&](std::size_t i) { return in_box(i) ? i : 2; }), 0U);

  OK(cuMemcpyAsync(pinned, device, kSize, client.stream));
  OK(cuMemcpy2DAsync(&box, client.stream));
  EXPECT_EQ(wrong_words([](std::size_t i) { return i; }), 0U);
}

}  // namespace
}  // namespace ctxbroker::test
