// A launch that the driver refuses is that call's error, and the session goes on.
#include "tests/clientlib/cuda/graph/support.hpp"

namespace ctxbroker::test {
namespace {

class Launches : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(Launches);

using Attributes = std::vector<CUlaunchAttribute>;

constexpr CUlaunchAttribute kCooperative{.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
                                         .value = {.cooperative = 1}};

CUlaunchAttribute clusters_of(unsigned blocks) {
  return {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value = {.clusterDim = {blocks, 1, 1}}};
}

CUresult launch(const Client& client, unsigned blocks, unsigned threads, unsigned shared_bytes,
                Attributes attributes) {
  std::uint32_t microseconds = 0;
  void* arguments[] = {&microseconds};
  const CUlaunchConfig config{blocks,
                              1,
                              1,
                              threads,
                              1,
                              1,
                              shared_bytes,
                              client.stream,
                              attributes.data(),
                              static_cast<unsigned>(attributes.size())};
  return cuLaunchKernelEx(&config, client.linger_function, arguments, nullptr);
}

int attribute(CUdevice_attribute which) { return get(cuDeviceGetAttribute, which, 0); }

void expect_session_goes_on(const Client& client) {
  const CUdeviceptr words = filled(1);
  client.triple_and_add(words, 1, client.stream);
  EXPECT_THAT(read(words, client.stream), Each(4U));
}

CLIENT_TEST(Launches, AnAcceptedKindDoesNotVouchForALargerOne) {
  const auto fitting = static_cast<unsigned>(
      attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *
      get(cuOccupancyMaxActiveBlocksPerMultiprocessor, client.linger_function, 64, 0));
  for (int round = 0; round < 2; ++round) {
    OK(launch(client, fitting + 1, 64, 0, {}));
    OK(launch(client, fitting, 64, 0, {kCooperative}));
    for (const CUresult code : {launch(client, fitting + 1, 64, 0, {kCooperative}),
                                launch(client, fitting, 1024, 0, {kCooperative}),
                                launch(client, fitting, 64, 40 << 10, {kCooperative})})
      EXPECT_EQ(code, CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
    EXPECT_EQ(launch(client, 64, 1, 0, {clusters_of(32)}), CUDA_ERROR_INVALID_CLUSTER_SIZE);
    EXPECT_EQ(launch(client, 3, 1, 0, {clusters_of(2)}), CUDA_ERROR_INVALID_CLUSTER_SIZE);
  }
  expect_session_goes_on(client);
}

CLIENT_TEST(Launches, OneThatIsRefusedFailsItsGraphsInstantiation) {
  std::uint32_t microseconds = 0;
  void* arguments[] = {&microseconds};
  CUDA_KERNEL_NODE_PARAMS kernel = one_block(client.linger_function, 1, arguments);
  kernel.gridDimX = 64;
  CUgraph graph = new_graph();
  const CUlaunchAttribute too_large = clusters_of(32);
  OK(cuGraphKernelNodeSetAttribute(add(cuGraphAddKernelNode, graph, {}, &kernel), too_large.id,
                                   &too_large.value));
  CUgraphExec executable = nullptr;
  EXPECT_EQ(cuGraphInstantiate(&executable, graph, 0), CUDA_ERROR_INVALID_CLUSTER_SIZE);
  expect_session_goes_on(client);
}

GPU_CLIENT_TEST(Launches, ClustersAreJudgedByTheDriver) {
  if (attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH) == 0) return expect_session_goes_on(client);
  const int most_shared = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  OK(cuFuncSetAttribute(client.linger_function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                        most_shared));
  CUlaunchAttribute eight = clusters_of(8);
  const auto shared_bytes = static_cast<unsigned>(most_shared);
  const CUlaunchConfig config{8, 1, 1, 1024, 1, 1, shared_bytes, nullptr, &eight, 1};
  const auto fitting =
      static_cast<unsigned>(8 * get(cuOccupancyMaxActiveClusters, client.linger_function, &config));
  OK(launch(client, fitting, 1024, shared_bytes, {eight, kCooperative}));
  EXPECT_EQ(launch(client, fitting + 8, 1024, shared_bytes, {eight, kCooperative}),
            CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);

  for (const int allowed : {0, 1, 0}) {
    OK(cuFuncSetAttribute(client.linger_function,
                          CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, allowed));
    EXPECT_EQ(launch(client, 10, 32, 0, {clusters_of(10)}),
              allowed != 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CLUSTER_SIZE);
  }
  expect_session_goes_on(client);
}

GPU_CLIENT_TEST(Launches, ARequiredBlockSizeIsEnforced) {
  constexpr const char* kPtx =
      ".version 7.0\n.target sm_75\n.address_size 64\n"
      ".visible .entry exactly_64() .reqntid 64, 1, 1 { ret; }\n";
  CUfunction function = get(cuModuleGetFunction, get(cuModuleLoadData, kPtx), "exactly_64");
  const auto with = [&](unsigned threads) {
    return cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, 0, client.stream, nullptr, nullptr);
  };
  OK(with(64));
  EXPECT_EQ(with(32), CUDA_ERROR_INVALID_VALUE);
  OK(with(64));
  expect_session_goes_on(client);
}

}  // namespace
}  // namespace ctxbroker::test
