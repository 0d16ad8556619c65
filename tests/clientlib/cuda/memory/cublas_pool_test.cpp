// The pool that cublasCreate allocates gets its memory when a command first names it. Here a
// stand-in has that name; process_test.cpp runs the real cuBLAS.
#include "tests/clientlib/cuda/client.hpp"

namespace {
constexpr std::size_t kPoolBytes = 64 << 20;
}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): cuBLAS's name.
extern "C" [[gnu::noinline, gnu::visibility("default")]] CUdeviceptr cublasCreate_v2() {
  return ctxbroker::test::get(cuMemAlloc, kPoolBytes);
}

namespace ctxbroker::test {
namespace {

using CublasPools = EveryDriver;
CTXBROKER_ON_EVERY_DRIVER(CublasPools);

std::size_t pools_backed() { return Session().memory().session / kPoolBytes; }

CLIENT_TEST(CublasPools, GetMemoryFromTheFirstCommandThatNamesThem) {
  const CUdeviceptr other = filled(1);
  const auto in_a_graph = [&](CUdeviceptr words) {
    OK(cuStreamBeginCapture(client.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    client.triple_and_add(words, 1, client.stream);
    CUgraphExec executable =
        get(cuGraphInstantiateWithFlags, get_of(cuStreamEndCapture, client.stream), 0ULL);
    OK(cuGraphLaunch(executable, client.stream));
  };
  const std::vector<std::function<void(CUdeviceptr)>> uses{
      [&](CUdeviceptr words) { client.triple_and_add(words, 1, client.stream); },
      [&](CUdeviceptr words) { OK(cuMemsetD32Async(words, 1, kWords, client.stream)); },
      [&](CUdeviceptr words) { OK(cuMemcpyAsync(words, other, kBytes, client.stream)); },
      [&](CUdeviceptr words) { OK(cuMemcpyHtoDAsync(words, "abc", 4, client.stream)); },
      [&](CUdeviceptr words) { OK(cuMemcpyHtoDAsync(other, &words, 8, client.stream)); },
      [&](CUdeviceptr words) { std::ignore = read(words, client.stream); },
      in_a_graph};
  const CUdeviceptr unused = cublasCreate_v2();
  for (const auto& use : uses) {
    const CUdeviceptr pool = cublasCreate_v2();
    client.triple_and_add(other, 1, client.stream);
    EXPECT_EQ(pools_backed(), 0U);
    use(pool + kPoolBytes - kBytes);
    OK(cuStreamSynchronize(client.stream));
    EXPECT_EQ(pools_backed(), 1U);
    OK(cuMemsetD32Async(pool, 2, kWords, client.stream));
    client.triple_and_add(pool, 1, client.stream);
    EXPECT_THAT(read(pool, client.stream), Each(7U));
    OK(cuMemFree(pool));
  }
  OK(cuMemFree(unused));
}

CLIENT_TEST(CublasPools, AreTheOnlyAllocationsThatWait) {
  std::ignore = get(cuMemAlloc, kPoolBytes);
  EXPECT_EQ(pools_backed(), 1U);
}

CLIENT_TEST(CublasPools, PastThirtyTwoHaveMemoryAtOnce) {
  for (int i = 0; i < 34; ++i) std::ignore = cublasCreate_v2();
  EXPECT_EQ(pools_backed(), 2U);
}

TEST_P(CublasPools, ThatFindNoRoomFailOnlyTheCommand) {
  setenv("CTXBROKER_LIMITS", "job=104857600", 1);
  in_client([](Client& client) {
    const CUdeviceptr pool = cublasCreate_v2();
    const CUdeviceptr rest = get(cuMemAlloc, kPoolBytes);
    TripleAndAdd arguments(pool, 1);
    const auto launch = [&] {
      return cuLaunchKernel(client.triple_and_add_function, 1, 1, 1, kWords, 1, 1, 0, client.stream,
                            arguments.list, nullptr);
    };
    EXPECT_EQ(launch(), CUDA_ERROR_OUT_OF_MEMORY);
    OK(cuMemFree(rest));
    OK(launch());
    OK(cuStreamSynchronize(client.stream));
  });
}

}  // namespace
}  // namespace ctxbroker::test
