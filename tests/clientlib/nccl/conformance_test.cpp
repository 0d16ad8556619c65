// What NVIDIA's NCCL allows or promises beyond the obvious, on one broker and on two.
#include <limits>
#include <thread>

#include "ipc/base/endpoint.hpp"
#include "tests/clientlib/nccl/program.hpp"

namespace ctxbroker::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

class NcclConformance : public EveryDriver {
 protected:
  static void on_one_broker_and_two(const std::function<void(Rank&)>& body) {
    run_ranks({0, 0}, body);
    run_ranks({0, 1}, body);
  }
};
CTXBROKER_ON_EVERY_DRIVER(NcclConformance);

TEST_P(NcclConformance, DestroyWaitsForTheWorkOnEveryStream) {
  on_one_broker_and_two([](Rank& own) {
    own.join();
    CUstream other = open_device();
    const DeviceArray<int> values({1, 2});
    for (const int at : {0, 1}) {
      if (own.rank == 1) usleep(100'000);  // Gives a destroy that does not wait time to return.
      int* const value = values.data() + at;
      MUST(
          ncclAllReduce(value, value, 1, ncclInt, ncclSum, own.comm, at == 0 ? own.stream : other));
    }
    MUST(ncclCommDestroy(own.comm));
    EXPECT_EQ(cuStreamQuery(own.stream), CUDA_SUCCESS);
    EXPECT_EQ(cuStreamQuery(other), CUDA_SUCCESS);
    EXPECT_THAT(values.read(nullptr), ElementsAre(2, 4));
  });
}

TEST_P(NcclConformance, DestroyTellsOfWorkThatFailed) {
  on_one_broker_and_two([](Rank& own) {
    own.join();
    EXPECT_EQ(own.sum(own.comm, 1), 2);
    if (own.rank == 1) return MUST(ncclCommDestroy(own.comm));
    const DeviceArray<int> value({1});
    MUST(ncclAllReduce(value.data(), value.data(), 1, ncclInt, ncclSum, own.comm, own.stream));
    EXPECT_EQ(ncclCommDestroy(own.comm), ncclRemoteError);
    EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr("without queuing"));
    MUST(cuStreamSynchronize(own.stream));
  });
}

TEST_P(NcclConformance, AnAbortEndsADestroyThatWaits) {
  run_ranks({0}, [](Rank& own) {
    std::array<ncclComm_t, 2> comms{};
    MUST(ncclCommInitAll(comms.data(), 2, std::array{0, 0}.data()));
    const DeviceArray<int> value({1});
    MUST(ncclRecv(value.data(), 1, ncclInt, 1, comms[0], own.stream));
    // If this thread is late, it finds no communicator.
    const std::jthread destroyer([&] {
      EXPECT_THAT(ncclCommDestroy(comms[0]), testing::AnyOf(ncclSuccess, ncclInvalidArgument));
    });
    usleep(100'000);
    MUST(ncclCommAbort(comms[0]));
  });
}

TEST_P(NcclConformance, OnlyOneRankNeedCallAnEmptyCollective) {
  on_one_broker_and_two([](Rank& own) {
    own.join();
    const auto call_all = [&] {
      MUST(ncclAllReduce(nullptr, nullptr, 0, ncclFloat, ncclAvg, own.comm, own.stream));
      MUST(ncclReduce(nullptr, nullptr, 0, ncclFloat, ncclSum, 1, own.comm, own.stream));
      MUST(ncclReduceScatter(nullptr, nullptr, 0, ncclInt, ncclMax, own.comm, own.stream));
      MUST(ncclBroadcast(nullptr, nullptr, 0, ncclInt, 0, own.comm, own.stream));
      MUST(ncclAllGather(nullptr, nullptr, 0, ncclInt, own.comm, own.stream));
      MUST(ncclAlltoAll(nullptr, nullptr, 0, ncclInt, own.comm, own.stream));
      MUST(ncclGather(nullptr, nullptr, 0, ncclInt, 0, own.comm, own.stream));
      MUST(ncclScatter(nullptr, nullptr, 0, ncclInt, 0, own.comm, own.stream));
    };
    if (own.rank == 0) call_all();
    const DeviceArray<int> value({own.rank + 1});
    MUST(ncclGroupStart());
    if (own.rank == 1) call_all();
    MUST(ncclAllReduce(value.data(), value.data(), 1, ncclInt, ncclSum, own.comm, own.stream));
    MUST(ncclGroupEnd());
    EXPECT_THAT(value.read(own.stream), ElementsAre(3));
    EXPECT_EQ(ncclBcast(nullptr, 0, ncclInt, 2, own.comm, own.stream), ncclInvalidArgument);
  });
}

TEST_P(NcclConformance, WhatOnlyMovesDataIsMatchedByItsBytes) {
  on_one_broker_and_two([](Rank& own) {
    own.join();
    const DeviceArray<int> in({10 * own.rank + 1, 10 * own.rank + 2});
    const bool first = own.rank == 0;
    const ncclDataType_t type = first ? ncclFloat : ncclChar;
    const std::size_t count = first ? 1 : 4;
    const auto result = [&](const auto& function, auto... root) {
      const DeviceArray<int> out({0, 0});
      MUST(function(in.data(), out.data(), count, type, root..., own.comm, own.stream));
      return out.read(own.stream);
    };
    EXPECT_THAT(result(ncclBroadcast, 1), ElementsAre(11, 0));
    EXPECT_THAT(result(ncclAllGather), ElementsAre(1, 11));
    EXPECT_THAT(result(ncclAlltoAll), ElementsAre(1 + own.rank, 11 + own.rank));
    EXPECT_THAT(result(ncclGather, 0), ElementsAre(first ? 1 : 0, first ? 11 : 0));
    EXPECT_THAT(result(ncclScatter, 0), ElementsAre(1 + own.rank, 0));
    MUST(first ? ncclSend(in.data(), count, type, 1, own.comm, own.stream)
               : ncclRecv(in.data(), count, type, 0, own.comm, own.stream));
    EXPECT_EQ(in.read(own.stream).front(), 1);

    MUST(ncclBcast(in.data(), 1, type, 0, own.comm, own.stream));
    EXPECT_NE(cuStreamSynchronize(own.stream), CUDA_SUCCESS);
    EXPECT_EQ(ncclCommDestroy(own.comm), ncclInvalidUsage);
    EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr("1 float32"));
  });
}

/// Every rank has `value`, in enough elements for the kernel's vectors and its edge.
template <class T>
void check_average_of_equals(const Rank& own, ncclDataType_t type, T value) {
  SCOPED_TRACE(type);
  constexpr int kCount = 37;
  const DeviceArray<T> in(std::vector<T>(kCount * own.size, value));
  const DeviceArray<T> out{std::vector<T>(kCount)};
  MUST(ncclReduceScatter(in.data(), out.data(), kCount, type, ncclAvg, own.comm, own.stream));
  EXPECT_THAT(out.read(own.stream), Each(value));
  MUST(ncclAllReduce(in.data(), in.data(), kCount, type, ncclAvg, own.comm, own.stream));
  EXPECT_THAT(in.read(own.stream), Each(value));
}

TEST_P(NcclConformance, TheAverageOfFiniteNumbersIsFinite) {
  for (const std::vector<int>& brokers : {std::vector{0, 0}, {0, 0, 0, 0}, {0, 1, 1, 1}}) {
    run_ranks(brokers, [](Rank& own) {
      own.join();
      check_average_of_equals(own, ncclFloat32, 0x1.8p127F);
      check_average_of_equals(own, ncclFloat64, -0x1.8p1023);
      check_average_of_equals<std::uint16_t>(own, ncclBfloat16, 0x7f40);
      check_average_of_equals<std::uint16_t>(own, ncclFloat16, 0x7800);
      check_average_of_equals(own, ncclFloat32, std::numeric_limits<float>::infinity());
    });
  }
  run_ranks({0, 0, 0}, [](Rank& own) {
    own.join();
    check_average_of_equals(own, ncclFloat32, std::numeric_limits<float>::max());
    check_average_of_equals(own, ncclFloat32, std::numeric_limits<float>::denorm_min());
  });
}

/// Points NCCL_COMM_ID at a free port of this machine.
class NcclCommId : public NcclConformance {
 protected:
  void SetUp() override {
    NcclConformance::SetUp();
    // While this is bound, no other test is given the port.
    reservation_ = address_.bind();
    address_ = ipc::Endpoint::of(reservation_);
    setenv("NCCL_COMM_ID", address_.name().c_str(), 1);
  }
  void TearDown() override { unsetenv("NCCL_COMM_ID"); }

  ipc::Endpoint address_{ipc::Endpoint::Family::kIpv4, 0, {127, 0, 0, 1}};
  ipc::Fd reservation_;
};
CTXBROKER_ON_EVERY_DRIVER(NcclCommId);

TEST_P(NcclCommId, ServesOneCommunicatorAfterAnotherAndOneJobAfterAnother) {
  for (const std::vector<int>& brokers : {std::vector{0, 0, 0}, {0, 0, 0}, {0, 1, 1}}) {
    run_ranks(brokers, [](Rank& own) {
      std::array<ncclComm_t, 3> comms{};
      for (ncclComm_t& comm : comms) {
        MUST(ncclGetUniqueId(&own.id));
        MUST(ncclCommInitRank(&comm, own.size, own.id, own.rank));
      }
      for (ncclComm_t comm : comms) EXPECT_EQ(own.sum(comm, 1 << own.rank), 7);
    });
  }
}

TEST_P(NcclCommId, ServesAGroupOfOneThreadAndIgnoresAStranger) {
  run_ranks({0}, [&](Rank& own) {
    std::array<ncclComm_t, 2> comms{};
    MUST(ncclGroupStart());
    for (const int rank : {1, 0}) MUST(ncclCommInitRank(&comms[rank], 2, own.id, rank));
    const ipc::Fd stranger = address_.connect();
    MUST(ncclGroupEnd());
    const DeviceArray<int> values({1, 2});
    MUST(ncclGroupStart());
    for (const int rank : {0, 1})
      MUST(ncclBcast(values.data() + rank, 1, ncclInt, 1, comms[rank], own.stream));
    MUST(ncclGroupEnd());
    EXPECT_THAT(values.read(own.stream), Each(2));
  });
}

TEST_P(NcclCommId, NamesWhatIsWrong) {
  run_ranks({0, 0}, [](Rank& own) {
    EXPECT_EQ(ncclCommInitRank(&own.comm, 3 - own.rank, own.id, own.rank), ncclInvalidUsage);
  });
  run_ranks({0}, [&](Rank& own) {
    const auto expect = [](ncclResult_t result, ncclResult_t wanted, const std::string& text) {
      EXPECT_EQ(result, wanted) << text;
      EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr(text));
    };
    setenv("CTXBROKER_JOIN_TIMEOUT", "0.1", 1);
    expect(ncclCommInitRank(&own.comm, 2, own.id, 1), ncclRemoteError, "rank 0 did not answer");
    expect(ncclCommInitRank(&own.comm, 3, own.id, 0), ncclRemoteError, "2 of 3 ranks did not call");
    expect(ncclCommInitRank(&own.comm, 2, own.id, 2), ncclInvalidArgument, "no rank 2");
    ASSERT_EQ(listen(reservation_.get(), 1), 0);
    expect(ncclCommInitRank(&own.comm, 2, own.id, 0), ncclSystemError, "must name a free port");
    for (const char* bad : {"127.0.0.1", "127.0.0.1:", "127.0.0.1:70000", "127.0.0.1:80x"}) {
      setenv("NCCL_COMM_ID", bad, 1);
      expect(ncclGetUniqueId(&own.id), ncclInvalidArgument, bad);
    }
  });
}

}  // namespace
}  // namespace ctxbroker::test
