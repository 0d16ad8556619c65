// The calls that came after NCCL 2.26, and the order in which PyTorch 2.16 makes its calls.
#include "tests/clientlib/nccl/newer_calls.hpp"

#include <thread>

namespace ctxbroker::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr std::size_t kOne = 1;

class NewerNccl : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(NewerNccl);

/// As PyTorch waits for every call.
void settle(ncclComm_t comm, ncclResult_t result) {
  EXPECT_TRUE(eventually([&] {
    if (result == ncclInProgress) MUST(ncclCommGetAsyncError(comm, &result));
    return result != ncclInProgress;
  }));
  MUST(result);
}

void expect_error(ncclResult_t result, ncclResult_t wanted, const std::string& text) {
  EXPECT_EQ(result, wanted) << text;
  EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr(text));
}

/// Rank r of 2 has 10r + 1 and 10r + 2.
void check_config_collectives(const Rank& own, const CollConfig* config) {
  const DeviceArray<int> in({10 * own.rank + 1, 10 * own.rank + 2});
  const auto result = [&](const char* name, auto... more) {
    const DeviceArray<int> out({0, 0});
    MUST(call(name, in.data(), out.data(), kOne, ncclInt, more..., own.comm, own.stream, config));
    return out.read(own.stream);
  };
  const bool root = own.rank == 1;
  EXPECT_THAT(result("ncclAllReduceConfig", ncclSum), ElementsAre(12, 0));
  EXPECT_THAT(result("ncclReduceConfig", ncclProd, 1), ElementsAre(root ? 11 : 0, 0));
  EXPECT_THAT(result("ncclReduceScatterConfig", ncclSum), ElementsAre(root ? 14 : 12, 0));
  EXPECT_THAT(result("ncclBroadcastConfig", 1), ElementsAre(11, 0));
  EXPECT_THAT(result("ncclAllGatherConfig"), ElementsAre(1, 11));
  EXPECT_THAT(result("ncclAlltoAllConfig"), ElementsAre(1 + own.rank, 11 + own.rank));
  EXPECT_THAT(result("ncclGatherConfig", 1), ElementsAre(root ? 1 : 0, root ? 11 : 0));
  EXPECT_THAT(result("ncclScatterConfig", 1), ElementsAre(11 + own.rank, 0));
}

TEST_P(NewerNccl, CollectivesTakeAConfig) {
  run_ranks({0, 0}, [](Rank& own) {
    own.join();
    CollConfig config;
    check_config_collectives(own, nullptr);
    check_config_collectives(own, &config);

    // The struct of 2.31 ends before the event.
    config.size = offsetof(CollConfig, launch_event);
    config.launch_event = reinterpret_cast<CUevent>(&config);
    check_config_collectives(own, &config);

    config.magic = 0;
    EXPECT_THROW(check_config_collectives(own, &config), std::runtime_error);
    EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr("NCCL_COLLCONFIG_INITIALIZER"));
  });
}

TEST_P(NewerNccl, TheLaunchEventFollowsEarlierWorkButNotTheCollective) {
  run_ranks({0}, [](Rank& own) {
    std::array<ncclComm_t, 2> comms{};
    MUST(ncclCommInitAll(comms.data(), 2, std::array{0, 0}.data()));
    CUstream other = open_device();
    const DeviceArray<int> values({1, 2, 0});
    int* const data = values.data();
    CollConfig config;
    MUST(cuEventCreate(&config.launch_event, CU_EVENT_DISABLE_TIMING));

    MUST(ncclRecv(data + 2, 1, ncclInt, 1, comms[0], own.stream));
    MUST(call("ncclAllReduceConfig", data, data, kOne, ncclInt, ncclSum, comms[0], own.stream,
              &config));
    EXPECT_EQ(cuEventQuery(config.launch_event), CUDA_ERROR_NOT_READY);
    MUST(ncclSend(data + 1, 1, ncclInt, 0, comms[1], other));
    MUST(cuEventSynchronize(config.launch_event));
    MUST(ncclAllReduce(data + 1, data + 1, 1, ncclInt, ncclSum, comms[1], other));
    EXPECT_THAT(values.read(own.stream), ElementsAre(3, 3, 2));
  });
}

/// init_process_group, some steps, new_group, suspend and resume, and destroy_process_group.
void act_as_torch(Rank& own, int blocking) {
  int number = 0;
  MUST(ncclGetVersion(&number));
  EXPECT_GE(number, 23100);
  NewConfig config{.blocking = blocking};
  const ncclResult_t begun =
      ncclCommInitRankConfig(&own.comm, own.size, own.id, own.rank, config.get());
  settle(own.comm, begun);
  MUST(ncclCommUserRank(own.comm, &number));
  EXPECT_EQ(number, own.rank);
  std::jthread watchdog([&](const std::stop_token& stop) {
    for (ncclResult_t state{}; !stop.stop_requested(); usleep(1000)) {
      EXPECT_EQ(ncclCommGetAsyncError(own.comm, &state), ncclSuccess);
      EXPECT_THAT(state, testing::AnyOf(ncclSuccess, ncclInProgress));
    }
  });

  const DeviceArray<int> in(std::vector(3, own.rank + 1));
  const DeviceArray<int> out({0, 0, 0});
  void* registration = nullptr;
  MUST(ncclCommRegister(own.comm, in.data(), 12, &registration));
  // An all-to-all with uneven splits: only a lower rank has an element for a higher one.
  MUST(ncclGroupStart());
  for (int peer = 0; peer < own.size; ++peer) {
    MUST(ncclSend(in.data() + peer, own.rank < peer, ncclInt, peer, own.comm, own.stream));
    MUST(ncclRecv(out.data() + peer, peer < own.rank, ncclInt, peer, own.comm, own.stream));
  }
  settle(own.comm, ncclGroupEnd());
  EXPECT_THAT(out.read(own.stream), ElementsAre(own.rank > 0, own.rank > 1 ? 2 : 0, 0));
  // An all-gather into a list of tensors.
  MUST(ncclGroupStart());
  for (int root = 0; root < own.size; ++root)
    MUST(ncclBroadcast(in.data(), out.data() + root, 1, ncclInt, root, own.comm, own.stream));
  settle(own.comm, ncclGroupEnd());
  EXPECT_THAT(out.read(own.stream), ElementsAre(1, 2, 3));

  ncclComm_t child = nullptr;
  const int color = own.rank == 0 ? NCCL_SPLIT_NOCOLOR : 1;
  settle(own.comm, ncclCommSplit(own.comm, color, own.rank, &child, config.get()));
  if (own.rank != 0) {
    settle(child, ncclInProgress);
    EXPECT_EQ(own.sum(child, own.rank), 3);
    MUST(ncclCommDestroy(child));
  }

  const auto stats = [&] {
    std::vector<std::uint64_t> values(4, 99);
    for (int stat = 0; stat < 4; ++stat)
      MUST(call("ncclCommMemStats", own.comm, stat, &values[stat]));
    return values;
  };
  MUST(call("ncclCommSuspend", own.comm, 1));
  EXPECT_THAT(stats(), ElementsAre(0, 1, 0, 0));
  expect_error(ncclBcast(in.data(), 1, ncclInt, 0, own.comm, own.stream), ncclInvalidUsage,
               "ncclCommResume");
  MUST(call("ncclCommResume", own.comm));
  expect_error(call("ncclCommResume", own.comm), ncclInvalidUsage, "not suspended");
  EXPECT_THAT(stats(), Each(0));
  EXPECT_EQ(own.sum(own.comm, 1), 3);

  watchdog = {};
  MUST(ncclCommDeregister(own.comm, registration));
  MUST(ncclCommDestroy(own.comm));
}

TEST_P(NewerNccl, ServesTheCallsOfPyTorch) {
  for (const int blocking : {INT_MIN, 0}) {
    run_ranks({0, 0, blocking == 0 ? 1 : 0}, [&](Rank& own) { act_as_torch(own, blocking); });
  }
}

TEST_P(NewerNccl, ARevokedCommunicatorFreesItsStreamAndCanShrink) {
  run_ranks({0, 0, 0}, [](Rank& own) {
    own.join();
    const DeviceArray<int> value({1});
    MUST(ncclRecv(value.data(), 1, ncclInt, (own.rank + 1) % 3, own.comm, own.stream));
    expect_error(call("ncclCommRevoke", own.comm, 1), ncclInvalidArgument, "flags");
    MUST(call("ncclCommRevoke", own.comm, 0));
    MUST(cuStreamSynchronize(own.stream));
    settle(own.comm, ncclInProgress);

    ncclComm_t rest = nullptr;
    expect_error(ncclBcast(value.data(), 1, ncclInt, 0, own.comm, own.stream), ncclInvalidUsage,
                 "revoked");
    expect_error(ncclCommFinalize(own.comm), ncclInvalidUsage, "finalized");
    expect_error(call("ncclCommRevoke", own.comm, 0), ncclInvalidArgument, "before");
    expect_error(ncclCommSplit(own.comm, 0, 0, &rest, nullptr), ncclInvalidUsage, "ncclCommSplit");
    if (int excluded = 0; own.rank != excluded) {
      MUST(ncclCommShrink(own.comm, &excluded, 1, &rest, nullptr, NCCL_SHRINK_ABORT));
      EXPECT_EQ(own.sum(rest, own.rank), 3);
    }
    MUST(ncclCommDestroy(own.comm));
  });
}

TEST_P(NewerNccl, ACommunicatorGrowsByRanksOfAnyBroker) {
  for (const std::vector<int>& brokers : {std::vector{0, 0, 0}, {0, 0, 1}, {0, 1, 1}}) {
    run_ranks(brokers, [](Rank& own) {
      // The world only carries the id to rank 2, which is new to the pair.
      own.join();
      ncclComm_t pair = nullptr;
      MUST(ncclCommSplit(own.comm, own.rank < 2 ? 0 : NCCL_SPLIT_NOCOLOR, 0, &pair, nullptr));
      for (int round = 0; round < 2; ++round) {
        ncclUniqueId id{};
        if (own.rank == 1) MUST(call("ncclCommGetUniqueId", pair, &id));
        const DeviceArray<ncclUniqueId> carried({id});
        MUST(ncclBcast(carried.data(), sizeof id, ncclChar, 1, own.comm, own.stream));
        id = carried.read(own.stream).front();

        ncclComm_t grown = nullptr;
        const auto grow = [&](int size, const ncclUniqueId* given, int rank) {
          return call("ncclCommGrow", pair, size, given, rank, &grown, nullptr);
        };
        if (own.rank < 2) {
          expect_error(grow(1, nullptr, -1), ncclInvalidArgument, "cannot grow to 1");
          expect_error(grow(3, &own.id, -1), ncclInvalidArgument, "ncclCommGetUniqueId");
        }
        MUST(grow(3, own.rank == 0 ? nullptr : &id, own.rank == 2 ? 2 : -1));
        int rank = -1;
        MUST(ncclCommUserRank(grown, &rank));
        EXPECT_EQ(rank, own.rank);
        EXPECT_EQ(own.sum(grown, 1 << own.rank), 7);
        MUST(ncclCommDestroy(grown));
      }
    });
  }
}

TEST_P(NewerNccl, ThePropertiesShowNoDeviceApi) {
  run_ranks({0, 0}, [](Rank& own) {
    own.join();
    // The struct of 2.29 has 40 bytes: a header, four numbers, two flags, and the type of GIN.
    std::array<unsigned, 12> words{40, 0, kMagic, 22900, 9, 9, 9, 9, 9, 9, 9, 9};
    MUST(call("ncclCommQueryProperties", own.comm, words.data()));
    words[8] &= 0xffff;
    EXPECT_THAT(words, ElementsAre(40, 0, kMagic, 22900, own.rank, 2, 0, ~0U, 0, 0, 9, 9));
  });
}

TEST_P(NewerNccl, RefusesTheRestByName) {
  run_ranks({0}, [](Rank& own) {
    own.join();
    for (const char* name : {"ncclPutSignal", "ncclWaitSignal", "ncclWinGetUserPtr",
                             "ncclGetPeerDevicePointer", "ncclParamBind"}) {
      expect_error(call(name, own.comm), ncclInvalidUsage, name);
    }
    EXPECT_EQ(call<int>("ncclTeamRankToWorld", own.comm), -1);
    EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr("ncclTeamRankToWorld"));

    std::array<unsigned, 8> encryption{32, 0, kMagic, kNewVersion};
    MUST(call("ncclSetEncryption", encryption.data()));
    encryption[4] = 1;
    expect_error(call("ncclSetEncryption", encryption.data()), ncclInvalidUsage,
                 "ncclSetEncryption");
  });
}

}  // namespace
}  // namespace ctxbroker::test
