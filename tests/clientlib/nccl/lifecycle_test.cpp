// How communicators of libnccl.so.2 begin, fail and end.
#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "tests/clientlib/nccl/program.hpp"

namespace ctxbroker::test {
namespace {

using testing::HasSubstr;

class NcclLifecycle : public Sandbox {
 protected:
  NcclLifecycle() { setenv("CTXBROKER_BACKEND", "host", 1); }
};

ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state = ncclInternalError;
  MUST(ncclCommGetAsyncError(comm, &state));
  return state;
}

/// Polls until the state is another than `passing`.
ncclResult_t state_after(ncclResult_t passing, ncclComm_t comm) {
  EXPECT_TRUE(eventually([&] { return state_of(comm) != passing; }));
  return state_of(comm);
}

TEST_F(NcclLifecycle, OneThreadDrivesEveryRankThroughGroups) {
  run_ranks({0}, [](Rank& own) {
    std::array<ncclComm_t, 3> all{};
    std::array<ncclComm_t, 3> joined{};
    std::array<ncclComm_t, 3> parts{};
    MUST(ncclCommInitAll(all.data(), 3, std::array{0, 0, 0}.data()));
    MUST(ncclGroupStart());
    for (int i = 0; i < 3; ++i) MUST(ncclCommInitRank(&joined[i], 3, own.id, i));
    for (int i = 0; i < 3; ++i) MUST(ncclCommSplit(all[i], 0, 0, &parts[i], nullptr));
    MUST(ncclGroupEnd());
    const DeviceArray<int> values({1, 2, 3});
    for (const auto& comms : {all, joined, parts}) {
      MUST(ncclGroupStart());
      for (int i = 0; i < 3; ++i) {
        MUST(ncclAllReduce(values.data() + i, values.data() + i, 1, ncclInt, ncclSum, comms[i],
                           own.stream));
      }
      MUST(ncclGroupEnd());
    }
    EXPECT_THAT(values.read(own.stream), testing::Each(54));
  });
}

TEST_F(NcclLifecycle, NothingWaitsInACommunicatorThatDoesNotBlock) {
  run_ranks({0}, [](Rank& own) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    std::array<ncclComm_t, 2> comms{};
    std::array<ncclComm_t, 2> parts{};
    EXPECT_EQ(ncclCommInitRankConfig(comms.data(), 2, own.id, 0, &config), ncclInProgress);
    EXPECT_EQ(state_of(comms[0]), ncclInProgress);
    EXPECT_EQ(ncclCommInitRankScalable(&comms[1], 2, 1, 1, &own.id, &config), ncclInProgress);
    for (ncclComm_t comm : comms) EXPECT_EQ(state_after(ncclInProgress, comm), ncclSuccess);
    for (int i = 0; i < 2; ++i)
      EXPECT_EQ(ncclCommSplit(comms[i], 0, 0, &parts[i], nullptr), ncclInProgress);
    for (ncclComm_t part : parts) EXPECT_EQ(state_after(ncclInProgress, part), ncclSuccess);

    const DeviceArray<int> values({1, 0});
    MUST(ncclSend(values.data(), 1, ncclInt, 1, parts[0], own.stream));
    EXPECT_EQ(ncclCommFinalize(parts[0]), ncclInProgress);
    MUST(ncclRecv(values.data() + 1, 1, ncclInt, 0, parts[1], nullptr));
    EXPECT_EQ(state_after(ncclInProgress, parts[0]), ncclSuccess);
  });
}

TEST_F(NcclLifecycle, SurvivorsShrinkAndGoOn) {
  for (const std::vector<int>& brokers : {std::vector{0, 0, 0}, std::vector{0, 1, 2}}) {
    run_ranks(brokers, [](Rank& own) {
      own.join();
      EXPECT_EQ(own.sum(own.comm, 1), 3);
      int dead = 0;
      if (own.rank == dead) _exit(0);
      const DeviceArray<int> value({1});
      MUST(ncclAllReduce(value.data(), value.data(), 1, ncclInt, ncclSum, own.comm, own.stream));
      EXPECT_EQ(state_after(ncclSuccess, own.comm), ncclRemoteError);
      EXPECT_THAT(ncclGetLastError(own.comm), HasSubstr("rank 0 died"));
      EXPECT_NE(cuStreamSynchronize(own.stream), CUDA_SUCCESS);

      ncclComm_t rest = nullptr;
      MUST(ncclCommShrink(own.comm, &dead, 1, &rest, nullptr, NCCL_SHRINK_ABORT));
      MUST(ncclCommDestroy(own.comm));
      EXPECT_EQ(own.sum(rest, own.rank), 3);
    });
  }
}

TEST_F(NcclLifecycle, AnAbortFreesAWaitingThreadAndFailsThePeer) {
  run_ranks({0, 1}, [](Rank& own) {
    own.join();
    const DeviceArray<int> value({1});
    MUST(ncclRecv(value.data(), 1, ncclInt, 1 - own.rank, own.comm, own.stream));
    if (own.rank == 1) {
      EXPECT_EQ(state_after(ncclSuccess, own.comm), ncclRemoteError);
      EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr("rank 0 aborted"));
    }
    const std::jthread waiter([&] { cuStreamSynchronize(own.stream); });
    MUST(ncclCommAbort(own.comm));
    MUST(cuStreamSynchronize(own.stream));
  });
}

TEST_F(NcclLifecycle, ARankThatAbortedAndThenEndedIsNamedAsAborted) {
  for (const std::vector<int>& brokers : {std::vector{0, 0}, std::vector{0, 1}}) {
    run_ranks(brokers, [](Rank& own) {
      own.join();
      EXPECT_EQ(own.sum(own.comm, 1), 2);
      const DeviceArray<int> value({1});
      if (own.rank == 1) usleep(300'000);  // Gives the other's process time to end.
      MUST(ncclRecv(value.data(), 1, ncclInt, 1 - own.rank, own.comm, own.stream));
      if (own.rank == 0) {
        MUST(ncclCommRevoke(own.comm, 0));
        _exit(0);
      }
      EXPECT_EQ(state_after(ncclSuccess, own.comm), ncclRemoteError);
      EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr("rank 0 aborted"));
      MUST(ncclCommAbort(own.comm));
    });
  }
}

TEST_F(NcclLifecycle, RefusesByName) {
  run_ranks({0}, [](Rank& own) {
    const auto expect = [](ncclResult_t result, ncclResult_t wanted, const std::string& text) {
      EXPECT_EQ(result, wanted) << text;
      EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr(text));
    };
    ncclComm_t other = nullptr;
    expect(ncclCommInitRank(&other, 1, {}, 0), ncclInvalidArgument, "not a communicator id");
    expect(ncclCommInitRank(&other, 2, own.id, 2), ncclInvalidArgument, "no rank 2");
    own.join();
    expect(ncclCommInitRank(&other, 1, own.id, 0), ncclInvalidUsage, "new id");
    setenv("CTXBROKER_JOIN_TIMEOUT", "0.1", 1);
    MUST(ncclGetUniqueId(&own.id));
    expect(ncclCommInitRank(&other, 3, own.id, 1), ncclRemoteError, "ranks 0, 2 of 3");
    EXPECT_EQ(other, nullptr);

    const DeviceArray<int> values({1, 2});
    int* const data = values.data();
    int on_host = 0;
    expect(ncclBcast(data, 1, ncclInt, 0, nullptr, own.stream), ncclInvalidArgument,
           "communicator");
    expect(ncclBcast(data, 1, ncclInt, 1, own.comm, own.stream), ncclInvalidArgument, "root");
    expect(ncclBcast(data, 1, ncclNumTypes, 0, own.comm, own.stream), ncclInvalidArgument, "dtype");
    expect(ncclBcast(&on_host, 1, ncclInt, 0, own.comm, own.stream), ncclInvalidArgument, "buffer");
    expect(ncclAllReduce(data, data, 1, ncclInt, ncclNumOps, own.comm, own.stream),
           ncclInvalidArgument, "reduction");
    expect(ncclGroupEnd(), ncclInvalidUsage, "ncclGroupStart");
    ncclWindow_t window = nullptr;
    expect(ncclCommWindowRegister(own.comm, data, 4, &window, 0), ncclInvalidUsage,
           "ncclCommWindowRegister");

    MUST(ncclGroupStart());
    MUST(ncclBroadcast(data, data + 1, 1, ncclInt, 0, own.comm, own.stream));
    EXPECT_EQ(ncclSend(data, 1, ncclInt, 5, own.comm, own.stream), ncclInvalidArgument);
    expect(ncclGroupEnd(), ncclInvalidArgument, "peer");
    EXPECT_EQ(values.read(own.stream), (std::vector{1, 2}));
  });
}

TEST_F(NcclLifecycle, ExportsWhatPyTorchImportsBeyondTheHeader) {
  for (const char* name : {"ncclDevCommCreate", "ncclDevCommDestroy"})
    EXPECT_NE(dlsym(RTLD_DEFAULT, name), nullptr);
  int version = 0;
  MUST(pncclGetVersion(&version));
  EXPECT_EQ(version, 23207);
}

}  // namespace
}  // namespace ctxbroker::test
