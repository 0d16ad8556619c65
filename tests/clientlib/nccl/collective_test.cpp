// A plain nccl.h program gets exact results.
#include <algorithm>
#include <array>

#include "tests/clientlib/nccl/program.hpp"

namespace ctxbroker::test {
namespace {

constexpr int kCount = 1021;
constexpr int kRoot = 2;

int input(int rank, int i) { return (i * 7 + rank * 3 + i / kCount) % 4; }

template <class T, class Value>
std::vector<T> tabulate(int count, const Value& value) {
  std::vector<T> values(count);
  for (int i = 0; i < count; ++i) values[i] = static_cast<T>(value(i));
  return values;
}

double folded(ncclRedOp_t op, int size, int i) {
  double value = input(0, i);
  for (int rank = 1; rank < size; ++rank) {
    const double next = input(rank, i);
    value = op == ncclProd  ? value * next
            : op == ncclMax ? std::max(value, next)
            : op == ncclMin ? std::min(value, next)
                            : value + next;
  }
  return op == ncclAvg ? value / size : value;
}

template <class T>
void check_reductions(const Rank& own, ncclDataType_t type) {
  SCOPED_TRACE(type);
  const int all = own.size * kCount;
  const DeviceArray<T> in(tabulate<T>(all, [&](int i) { return input(own.rank, i); }));
  const DeviceArray<T> out{std::vector<T>(kCount)};
  for (const ncclRedOp_t op : {ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg}) {
    SCOPED_TRACE(op);
    const auto block = [&](int index) {
      return tabulate<T>(kCount, [&](int i) { return folded(op, own.size, index * kCount + i); });
    };
    MUST(ncclAllReduce(in.data(), out.data(), kCount, type, op, own.comm, own.stream));
    EXPECT_EQ(out.read(own.stream), block(0));
    MUST(ncclReduceScatter(in.data(), out.data(), kCount, type, op, own.comm, own.stream));
    EXPECT_EQ(out.read(own.stream), block(own.rank));
    MUST(ncclReduce(in.data() + kCount, out.data(), kCount, type, op, kRoot, own.comm, own.stream));
    EXPECT_EQ(out.read(own.stream), block(own.rank == kRoot ? 1 : own.rank));
  }
}

/// For a format with no C++ type: four ones add up to four, and average to one.
template <class Bits>
void check_narrow_float(const Rank& own, ncclDataType_t type, Bits one, Bits four) {
  SCOPED_TRACE(type);
  const DeviceArray<Bits> in(std::vector<Bits>(kCount, one));
  const DeviceArray<Bits> out{std::vector<Bits>(kCount)};
  for (const ncclRedOp_t op : {ncclSum, ncclAvg}) {
    MUST(ncclAllReduce(in.data(), out.data(), kCount, type, op, own.comm, own.stream));
    EXPECT_THAT(out.read(own.stream), testing::Each(op == ncclSum ? four : one));
  }
}

void check_scaled_sums(const Rank& own) {
  auto scale = static_cast<float>(own.rank + 1);
  const DeviceArray<float> scale_on_device({scale});
  for (const ncclScalarResidence_t place : {ncclScalarHostImmediate, ncclScalarDevice}) {
    const DeviceArray<float> values(std::vector<float>(kCount, 2));
    ncclRedOp_t op{};
    MUST(ncclRedOpCreatePreMulSum(&op, place == ncclScalarDevice ? scale_on_device.data() : &scale,
                                  ncclFloat, place, own.comm));
    MUST(ncclAllReduce(values.data(), values.data(), kCount, ncclFloat, op, own.comm, own.stream));
    MUST(ncclRedOpDestroy(op, own.comm));
    EXPECT_THAT(values.read(own.stream), testing::Each(own.size * (own.size + 1)));
  }
}

void check_moves(const Rank& own) {
  const int all = own.size * kCount;
  const auto unique = [&](int rank, int i) { return rank * all + i; };
  const DeviceArray<int> in(tabulate<int>(all, [&](int i) { return unique(own.rank, i); }));
  const auto expect = [&](int count, const auto& call, const auto& value) {
    const DeviceArray<int> out(std::vector<int>(count, -1));
    MUST(call(out.data()));
    EXPECT_EQ(out.read(own.stream), tabulate<int>(count, value));
  };
  const auto gathered = [&](int i) { return unique(i / kCount, i % kCount); };
  const auto transposed = [&](int i) { return unique(i / kCount, own.rank * kCount + i % kCount); };
  expect(
      kCount,
      [&](int* out) {
        return ncclBroadcast(in.data(), out, kCount, ncclInt, kRoot, own.comm, own.stream);
      },
      [&](int i) { return unique(kRoot, i); });
  expect(
      all,
      [&](int* out) {
        return ncclAllGather(in.data(), out, kCount, ncclInt, own.comm, own.stream);
      },
      gathered);
  expect(
      all,
      [&](int* out) {
        return ncclGather(in.data(), out, kCount, ncclInt, kRoot, own.comm, own.stream);
      },
      [&](int i) { return own.rank == kRoot ? gathered(i) : -1; });
  expect(
      kCount,
      [&](int* out) {
        return ncclScatter(in.data(), out, kCount, ncclInt, kRoot, own.comm, own.stream);
      },
      [&](int i) { return unique(kRoot, own.rank * kCount + i); });
  expect(
      all,
      [&](int* out) { return ncclAlltoAll(in.data(), out, kCount, ncclInt, own.comm, own.stream); },
      transposed);
  const auto by_sends = [&](int* out) {
    MUST(ncclGroupStart());
    for (int peer = 0, at = 0; peer < own.size; ++peer, at += kCount) {
      MUST(ncclSend(in.data() + at, kCount, ncclInt, peer, own.comm, own.stream));
      MUST(ncclRecv(out + at, kCount, ncclInt, peer, own.comm, own.stream));
    }
    return ncclGroupEnd();
  };
  expect(all, by_sends, transposed);
  MUST(ncclBcast(in.data(), all, ncclInt, kRoot, own.comm, nullptr));
  EXPECT_EQ(in.read(nullptr), tabulate<int>(all, [&](int i) { return unique(kRoot, i); }));
}

void check_graph(const Rank& own) {
  const DeviceArray<int> value({1});
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  MUST(cuStreamBeginCapture(own.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  MUST(ncclAllReduce(value.data(), value.data(), 1, ncclInt, ncclSum, own.comm, own.stream));
  MUST(cuStreamEndCapture(own.stream, &graph));
  MUST(cuGraphInstantiate(&executable, graph, 0));
  for (int i = 0; i < 2; ++i) MUST(cuGraphLaunch(executable, own.stream));
  EXPECT_EQ(value.read(own.stream).front(), own.size * own.size);
  MUST(cuGraphExecDestroy(executable));
  MUST(cuGraphDestroy(graph));
}

void check_split(const Rank& own) {
  ncclComm_t part = nullptr;
  MUST(ncclCommSplit(own.comm, own.rank == 0 ? NCCL_SPLIT_NOCOLOR : 7, -own.rank, &part, nullptr));
  ASSERT_EQ(part == nullptr, own.rank == 0);
  if (part == nullptr) return;
  int rank = 0;
  int size = 0;
  MUST(ncclCommUserRank(part, &rank));
  MUST(ncclCommCount(part, &size));
  EXPECT_EQ(std::pair(rank, size), std::pair(3 - own.rank, 3));
  EXPECT_EQ(own.sum(part, own.rank), 6);
  MUST(ncclCommDestroy(part));
}

void check_everything(Rank& own) {
  own.join();
  check_reductions<std::int8_t>(own, ncclInt8);
  check_reductions<std::uint8_t>(own, ncclUint8);
  check_reductions<std::int32_t>(own, ncclInt32);
  check_reductions<std::uint32_t>(own, ncclUint32);
  check_reductions<std::int64_t>(own, ncclInt64);
  check_reductions<std::uint64_t>(own, ncclUint64);
  check_reductions<float>(own, ncclFloat32);
  check_reductions<double>(own, ncclFloat64);
  check_narrow_float<std::uint16_t>(own, ncclFloat16, 0x3c00, 0x4400);
  check_narrow_float<std::uint16_t>(own, ncclBfloat16, 0x3f80, 0x4080);
  check_narrow_float<std::uint8_t>(own, ncclFloat8e4m3, 0x38, 0x48);
  check_narrow_float<std::uint8_t>(own, ncclFloat8e5m2, 0x3c, 0x44);
  check_scaled_sums(own);
  check_moves(own);
  check_graph(own);
  check_split(own);
  MUST(ncclCommFinalize(own.comm));
  MUST(ncclCommDestroy(own.comm));
}

class NcclProgram : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(NcclProgram);

TEST_P(NcclProgram, IsExactOnOneBrokerWithNoRealNccl) {
  use_own_sockets();
  run_ranks({0, 0, 0, 0}, [&](Rank& own) {
    setenv("CTXBROKER_NCCL", (folder() / "absent.so").c_str(), 1);
    check_everything(own);
  });
}

TEST_P(NcclProgram, IsExactOnTwoBrokers) { run_ranks({0, 1, 0, 0}, check_everything); }

/// Each rank sends on one branch and receives on the other. In one stream, both would send first.
TEST_P(NcclProgram, KeepsTheBranchesOfAGraphParallel) {
  use_own_sockets();
  run_ranks({0, 0}, [](Rank& own) {
    own.join();
    std::array<ncclComm_t, 2> sent_by{own.comm};
    MUST(ncclCommSplit(own.comm, 0, own.rank, &sent_by[1], nullptr));
    const int peer = 1 - own.rank;
    const DeviceArray<int> sent({10 + own.rank});
    const DeviceArray<int> received({0});
    CUstream side = nullptr;
    CUevent event = nullptr;
    CUgraph graph = nullptr;
    CUgraphExec executable = nullptr;
    MUST(cuStreamCreate(&side, CU_STREAM_NON_BLOCKING));
    MUST(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));

    MUST(cuStreamBeginCapture(own.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    MUST(cuEventRecord(event, own.stream));
    MUST(cuStreamWaitEvent(side, event, 0));
    MUST(ncclSend(sent.data(), 1, ncclInt, peer, sent_by[own.rank], own.stream));
    MUST(ncclRecv(received.data(), 1, ncclInt, peer, sent_by[peer], side));
    MUST(cuEventRecord(event, side));
    MUST(cuStreamWaitEvent(own.stream, event, 0));
    MUST(cuStreamEndCapture(own.stream, &graph));

    MUST(cuGraphInstantiate(&executable, graph, 0));
    for (int i = 0; i < 3; ++i) MUST(cuGraphLaunch(executable, own.stream));
    EXPECT_EQ(received.read(own.stream).front(), 10 + peer);
  });
}

}  // namespace
}  // namespace ctxbroker::test
