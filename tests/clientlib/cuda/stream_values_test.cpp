// Streams that write words, and wait for them.
#include "tests/clientlib/cuda/graph/support.hpp"

namespace ctxbroker::test {
namespace {

class StreamValues : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(StreamValues);

CLIENT_TEST(StreamValues, EachComparisonHoldsItsStreamAloneUntilItIsTrue) {
  struct Case {
    unsigned comparison;
    std::uint32_t value, too_early, enough;
  };
  const std::array places{filled(0), address_of(get(cuMemAllocHost, kBytes))};
  for (const CUdeviceptr word : places) {
    for (const Case& each : {Case{CU_STREAM_WAIT_VALUE_GEQ, 0xfffffffe, 0xfffffffd, 3},
                             {CU_STREAM_WAIT_VALUE_EQ, 5, 6, 5},
                             {CU_STREAM_WAIT_VALUE_AND, 6, 9, 4},
                             {CU_STREAM_WAIT_VALUE_NOR, 0xfffffffc, 3, 1}}) {
      const CUdeviceptr words = filled(1);
      OK(cuStreamWriteValue32(client.stream, word, each.too_early, 0));
      OK(cuStreamSynchronize(client.stream));
      OK(cuStreamWaitValue32(client.stream, word, each.value, each.comparison));
      client.triple_and_add(words, 1, client.stream);
      client.dawdle(client.other_stream);
      client.triple_and_add(words, 2, client.other_stream);
      OK(cuStreamWriteValue32(client.other_stream, word, each.enough, 0));
      EXPECT_THAT(read(words, client.stream), Each(16U)) << each.comparison;
    }
  }
}

CLIENT_TEST(StreamValues, AWaitHoldsUpNeitherALoadNorAHostFunction) {
  auto* const word = static_cast<std::uint64_t*>(get(cuMemAllocHost, kBytes));
  word[0] = word[1] = 0;
  constexpr std::uint64_t kWide = 1ULL << 40;
  OK(cuStreamWaitValue64(client.stream, address_of(word), kWide, CU_STREAM_WAIT_VALUE_EQ));
  OK(cuStreamWriteValue64(client.stream, address_of(word + 1), kWide + 1, 0));
  std::ignore = get(cuModuleLoadData, image().data());
  EXPECT_EQ(cuStreamQuery(client.stream), CUDA_ERROR_NOT_READY);
  const CUhostFn set = [](void* to) { std::atomic_ref(*static_cast<std::uint64_t*>(to)) = kWide; };
  OK(cuLaunchHostFunc(client.other_stream, set, word));
  OK(cuStreamSynchronize(client.stream));
  EXPECT_EQ(word[1], kWide + 1);
}

CLIENT_TEST(StreamValues, ABatchNodeCanBeReadAndChanged) {
  const CUdeviceptr words = filled(0);
  CUstreamBatchMemOpParams write{};
  write.writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, words, {1}};
  const CUDA_BATCH_MEM_OP_NODE_PARAMS batch{client.context, 1, &write, 0};
  CUgraph graph = new_graph();
  CUgraphNode node = add(cuGraphAddBatchMemOpNode, graph, {}, &batch);
  EXPECT_EQ(get_of(cuGraphNodeGetType, node), CU_GRAPH_NODE_TYPE_BATCH_MEM_OP);
  CUgraphExec executable = instantiate(graph);
  const auto result = [&](CUgraphExec launched) {
    OK(cuGraphLaunch(launched, client.stream));
    return read(words, client.stream, 1)[0];
  };
  write.writeValue.value = 2;
  EXPECT_EQ(get_of(cuGraphBatchMemOpNodeGetParams, node).paramArray[0].writeValue.value, 1U);
  EXPECT_EQ(result(executable), 1U);
  OK(cuGraphExecBatchMemOpNodeSetParams(executable, node, &batch));
  EXPECT_EQ(result(executable), 2U);
  write.writeValue.value = 3;
  OK(cuGraphBatchMemOpNodeSetParams(node, &batch));
  EXPECT_EQ(result(instantiate(graph)), 3U);
  write.writeValue.address += 2;
  EXPECT_EQ(cuGraphBatchMemOpNodeSetParams(node, &batch), CUDA_ERROR_INVALID_VALUE);
}

// NVIDIA's driver crashes on this, so the differential test cannot have it.
CLIENT_TEST(StreamValues, ABatchNeedsItsOperations) {
  EXPECT_EQ(cuStreamBatchMemOp(nullptr, 1, nullptr, 0), CUDA_ERROR_INVALID_VALUE);
}

CLIENT_TEST(StreamValues, ACapturedBatchWaitsInEachLaunch) {
  const CUdeviceptr flag = filled(0);
  const CUdeviceptr words = filled(0);
  std::array<CUstreamBatchMemOpParams, 2> batch{};
  batch[0].waitValue = {CU_STREAM_MEM_OP_WAIT_VALUE_32, flag, {1}, CU_STREAM_WAIT_VALUE_EQ};
  batch[1].writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, flag, {0}};
  CUgraphExec graph = instantiate(capture(client.stream, [&] {
    OK(cuStreamBatchMemOp(client.stream, batch.size(), batch.data(), 0));
    client.triple_and_add(words, 1, client.stream);
  }));
  for (std::uint32_t round = 1; round <= 2; ++round) {
    OK(cuGraphLaunch(graph, client.stream));
    client.dawdle(client.other_stream);
    OK(cuMemsetD32Async(words, round, kWords, client.other_stream));
    OK(cuStreamWriteValue32(client.other_stream, flag, 1, 0));
    EXPECT_THAT(read(words, client.stream), Each(3 * round + 1));
  }
}

}  // namespace
}  // namespace ctxbroker::test
