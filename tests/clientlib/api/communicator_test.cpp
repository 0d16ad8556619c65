// How ranks meet, wait for each other and fail.
#include <atomic>
#include <stdexcept>

#include "tests/clientlib/api/harness.hpp"

namespace ctxbroker::test {
namespace {

using std::chrono::milliseconds;
constexpr ReduceOp kSum = ReduceOp::kSum;

class Communicators : public EveryDriver {};
class Groups : public EveryDriver {};
class RankFailures : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(Communicators);
CTXBROKER_ON_EVERY_DRIVER(Groups);
CTXBROKER_ON_EVERY_DRIVER(RankFailures);

TEST(CommunicatorIds, AreUniqueAndSurviveAsText) {
  const CommunicatorId id = CommunicatorId::generate();
  const std::string text = id.to_string();
  EXPECT_NE(id.bytes, CommunicatorId::generate().bytes);
  EXPECT_EQ(CommunicatorId::parse(text).bytes, id.bytes);
  EXPECT_ERROR(kInvalidArgument, CommunicatorId::parse(""));
  EXPECT_ERROR(kInvalidArgument, CommunicatorId::parse(text.substr(1)));
  EXPECT_ERROR(kInvalidArgument, CommunicatorId::parse("?" + text.substr(1)));
}

TEST_P(Communicators, CarryATrainingLoopAmongProcesses) {
  constexpr int kSize = 8;
  const CommunicatorId id = CommunicatorId::generate();
  in_processes(kSize, [&](int rank) {
    const Client client(options());
    Communicator communicator(client.session, id, rank, kSize);
    EXPECT_EQ(communicator.rank(), rank);
    EXPECT_EQ(communicator.size(), kSize);
    const Tensor state = client.filled(1001, rank);
    communicator.broadcast(state, 3, client.stream);
    std::uint32_t expected = 3;
    // More commands than a stream holds, with no wait in between.
    for (std::uint32_t step = 0; step < 700; ++step) {
      client.triple_and_add(client.stream, state, step + rank);
      communicator.all_reduce(state, ReduceOp::kMax, client.stream);
      const std::uint32_t lowest = expected * 3 + step;
      expected = lowest > ~0U - (kSize - 1) ? ~0U : lowest + kSize - 1;
    }
    EXPECT_TRUE(holds(client.stream, state, expected));
    communicator.check();
  });
}

TEST_P(Communicators, RunAfterEachRanksEarlierWorkAndBeforeItsLaterWork) {
  const Client client(options());
  std::vector<Rank> ranks = make_ranks(client.session, 2);
  for (const auto kind : Roadblock::kKinds) {
    SCOPED_TRACE(kind);
    const Tensor prompt = client.filled(100, 1);
    const Tensor late = client.filled(100, 0);
    Roadblock roadblock(client, ranks[1].stream, kind);
    ranks[1].stream.fill(late, 2U);
    ranks[1]->all_reduce(late, kSum, ranks[1].stream);
    ranks[0]->all_reduce(prompt, kSum, ranks[0].stream);
    client.triple_and_add(ranks[0].stream, prompt, 1);
    EXPECT_FALSE(ranks[0].stream.done());
    roadblock.lift();
    EXPECT_TRUE(holds(ranks[0].stream, prompt, 10));
    EXPECT_TRUE(holds(ranks[1].stream, late, 3));
  }
}

TEST_P(Communicators, KeepTheTensorsOfAnOperationThatWaits) {
  const Client client(options());
  std::vector<Rank> ranks = make_ranks(client.session, 2);
  for (const std::size_t count : {100UL, kMiB}) {
    ranks[0]->all_reduce(client.filled(count, 1), kSum, ranks[0].stream);
    const Tensor successor = client.filled(count, 50);
    const Tensor other = client.filled(count, 2);
    ranks[1]->all_reduce(other, kSum, ranks[1].stream);
    EXPECT_TRUE(holds(ranks[1].stream, other, 3));
    EXPECT_TRUE(holds(ranks[1].stream, successor, 50));
  }
}

TEST_P(Communicators, DoNotHoldEachOtherUp) {
  const Client client(options());
  std::vector<Rank> first = make_ranks(client.session, 2);
  std::vector<Rank> second = make_ranks(client.session, 2);
  const Tensor values = client.filled(4, 1);
  first[0]->all_reduce(values.slice(0, 1), kSum, first[0].stream);
  second[1]->all_reduce(values.slice(2, 3), kSum, second[1].stream);
  second[0]->all_reduce(values.slice(3, 4), kSum, second[0].stream);
  EXPECT_EQ(second[0].stream.download<std::uint32_t>(values), (Words{1, 1, 2, 2}));
  first[1]->all_reduce(values.slice(1, 2), kSum, first[1].stream);
  EXPECT_TRUE(holds(first[0].stream, values, 2));
}

TEST_P(Communicators, PairSendsWithReceivesInOrderForEachPeer) {
  const Client client(options());
  std::vector<Rank> ranks = make_ranks(client.session, 3);
  for (std::uint32_t i = 0; i < 2; ++i) {
    ranks[1]->send(client.filled(1, 10 + i), 0, ranks[1].stream);
    ranks[2]->send(client.filled(1, 20 + i), 0, ranks[2].stream);
  }
  const Tensor inbox = client.filled(4, 0);
  std::size_t next = 0;
  for (const int peer : {2, 1, 1, 2}) {
    ranks[0]->receive(inbox.slice(next, next + 1), peer, ranks[0].stream);
    ++next;
  }
  EXPECT_EQ(ranks[0].stream.download<std::uint32_t>(inbox), (Words{20, 10, 11, 21}));
}

TEST_P(Communicators, LetNoRankPastABarrierEarly) {
  constexpr int kSize = 5;
  const Client client(options());
  std::vector<Rank> ranks = make_ranks(client.session, kSize);
  const Tensor value = client.filled(100, 0);
  client.dawdle(ranks[2].stream);
  ranks[2].stream.fill(value, 1U);
  std::atomic<int> arrivals = 0;
  in_threads(kSize, [&](int i) {
    for (int round = 1; round <= 20; ++round) {
      ++arrivals;
      ranks[i]->barrier(ranks[i].stream);
      EXPECT_GE(arrivals, round * kSize);
      EXPECT_TRUE(holds(client.stream, value, 1));
    }
  });
}

TEST_P(Communicators, RefuseImpossibleRanksAndSizes) {
  const Session session(options());
  const CommunicatorId id = CommunicatorId::generate();
  EXPECT_ERROR(kInvalidArgument, Communicator(session, id, 0, 0));
  EXPECT_ERROR(kInvalidArgument, Communicator(session, id, -1, 2));
  EXPECT_ERROR(kInvalidArgument, Communicator(session, id, 2, 2));
  EXPECT_THROW(Communicator(session, id, 0, Communicator::kMaxRanks + 1), Error);
  EXPECT_EQ(Communicator(session, id, 0, 1).size(), 1);
}

TEST_P(Communicators, RefuseBadArgumentsAndStayInStep) {
  const Client client(options());
  const Client neighbour(options());
  std::vector<Rank> ranks = make_ranks(client.session, 2);
  Rank& rank = ranks[0];
  Stream& stream = rank.stream;
  const Tensor four = client.filled(4, 1);
  const Tensor six = client.filled(6, 1);
  const Tensor floats(client.session, DType::kFloat32, {4});
  EXPECT_ERROR(kInvalidArgument, rank->all_reduce(four, six, kSum, stream));
  EXPECT_ERROR(kInvalidArgument, rank->all_reduce(four, floats, kSum, stream));
  EXPECT_ERROR(kInvalidArgument, rank->all_reduce(four, static_cast<ReduceOp>(99), stream));
  EXPECT_ERROR(kInvalidArgument, rank->all_reduce(six.slice(0, 4), six.slice(1, 5), kSum, stream));
  EXPECT_ERROR(kInvalidArgument, rank->all_reduce(neighbour.filled(4, 1), kSum, stream));
  EXPECT_ERROR(kInvalidArgument, rank->all_reduce(four, kSum, neighbour.stream));
  EXPECT_ERROR(kInvalidArgument, rank->all_gather(four, six, stream));
  EXPECT_ERROR(kInvalidArgument, rank->reduce_scatter(six, four, kSum, stream));
  EXPECT_ERROR(kInvalidArgument, rank->reduce(four, Tensor(), kSum, 0, stream));
  EXPECT_ERROR(kInvalidArgument, rank->reduce(four, four, kSum, -1, stream));
  EXPECT_ERROR(kInvalidArgument, rank->broadcast(four, 2, stream));
  EXPECT_ERROR(kInvalidArgument, rank->send(four, 2, stream));
  EXPECT_ERROR(kInvalidArgument, rank->receive(four, -1, stream));

  rank->all_reduce(four, kSum, stream);
  ranks[1]->all_reduce(six.slice(0, 4), kSum, ranks[1].stream);
  EXPECT_TRUE(holds(stream, four, 2));
}

TEST_P(Groups, LetEveryRankSendToEveryRankFirst) {
  constexpr int kSize = 4;
  const CommunicatorId id = CommunicatorId::generate();
  in_processes(kSize, [&](int rank) {
    const Session session(options());
    Stream& stream = session.stream();
    Communicator communicator(session, id, rank, kSize);
    const Tensor out(session, DType::kInt32, {kSize});
    const Tensor in(session, DType::kInt32, {kSize});
    stream.upload(out, std::array{10 * rank, 10 * rank + 1, 10 * rank + 2, 10 * rank + 3});
    Communicator::group([&] {
      for (int i = 0; i < kSize; ++i) communicator.send(out.slice(i, i + 1), i, stream);
      for (int i = 0; i < kSize; ++i) communicator.receive(in.slice(i, i + 1), i, stream);
    });
    EXPECT_EQ(stream.download<int>(in), (std::vector{rank, 10 + rank, 20 + rank, 30 + rank}));
  });
}

TEST_P(Groups, SpanCommunicatorsInAnyOrderAndMayNest) {
  const Client client(options());
  std::vector<Rank> first = make_ranks(client.session, 2);
  std::vector<Rank> second = make_ranks(client.session, 2);
  const Tensor values = client.filled(4, 0);
  client.stream.upload(values, Words{1, 2, 10, 20});
  client.stream.synchronize();
  Communicator::group([&] {
    first[0]->all_reduce(values.slice(0, 1), kSum, first[0].stream);
    second[0]->all_reduce(values.slice(2, 3), kSum, first[0].stream);
  });
  Communicator::group([&] {
    Communicator::group([&] { second[1]->all_reduce(values.slice(3, 4), kSum, first[1].stream); });
    first[1]->all_reduce(values.slice(1, 2), kSum, first[1].stream);
  });
  EXPECT_EQ(first[0].stream.download<std::uint32_t>(values), (Words{3, 3, 30, 30}));
}

TEST_P(Groups, SpanStreams) {
  const Client client(options());
  std::vector<Rank> ranks = make_ranks(client.session, 3);
  const Tensor values = client.filled(3, 2);
  Communicator::group([&] {
    for (int i = 0; i < 3; ++i) ranks[i]->all_reduce(values.slice(i, i + 1), kSum, ranks[i].stream);
  });
  for (Rank& rank : ranks) EXPECT_TRUE(holds(rank.stream, values, 6));
}

TEST_P(Groups, QueueNothingIfTheirBodyThrows) {
  const Client client(options());
  std::vector<Rank> ranks = make_ranks(client.session, 2);
  Rank& rank = ranks[0];
  const Tensor dropped = client.filled(1, 100);
  EXPECT_THROW(Communicator::group([&] {
                 rank->all_reduce(dropped, kSum, rank.stream);
                 throw std::logic_error("on second thought");
               }),
               std::logic_error);
  EXPECT_ERROR(kInvalidArgument, Communicator::group([&] { rank->barrier(rank.stream); }));
  Communicator::group([] {});

  const Tensor values = client.filled(2, 1);
  for (int i = 0; i < 2; ++i) ranks[i]->all_reduce(values.slice(i, i + 1), kSum, ranks[i].stream);
  EXPECT_TRUE(holds(rank.stream, values, 2));
  EXPECT_TRUE(holds(rank.stream, dropped, 100));
}

TEST_P(RankFailures, AJoinThatTimesOutNamesWhoDidNotCome) {
  const Session session(options());
  EXPECT_TRUE(throws(ErrorCode::kTimeout, "1, 2", [&] {
    const Communicator lonely(session, CommunicatorId::generate(), 0, 3, milliseconds(50));
  }));
  EXPECT_EQ(make_ranks(session, 2).at(1)->rank(), 1);
}

TEST_P(RankFailures, AJoinIsRefusedForATakenRankOrAnotherSize) {
  const Session session(options());
  for (const bool same_rank : {true, false}) {
    const CommunicatorId id = CommunicatorId::generate();
    std::atomic<int> mismatches = 0;
    in_threads(2, [&](int i) {
      try {
        const Communicator joined(session, id, same_rank ? 0 : i, same_rank ? 2 : 2 + i,
                                  milliseconds(2000));
        ADD_FAILURE() << "joined as rank " << joined.rank() << " of " << joined.size();
      } catch (const Error& error) {
        if (error.code() == ErrorCode::kMismatch) ++mismatches;
      }
    });
    EXPECT_GE(mismatches, 1);
  }
}

TEST_P(RankFailures, ADisagreementIsReportedToBothSides) {
  const Client client(options());
  const Tensor usual = client.filled(111, 1);
  const Tensor other = client.filled(111, 1);
  const Tensor longer = client.filled(222, 1);
  const Tensor floats(client.session, DType::kFloat32, {111});
  using Call = std::function<void(Rank&)>;
  const Call sum = [&](Rank& r) { r->all_reduce(usual, kSum, r.stream); };
  const auto expect_mismatch = [&](const Call& first, const Call& second,
                                   const std::array<std::string, 2>& words) {
    std::vector<Rank> ranks = make_ranks(client.session, 2);
    first(ranks[0]);
    second(ranks[1]);
    for (Rank& rank : ranks) {
      EXPECT_TRUE(throws(ErrorCode::kMismatch, words[0], [&] { rank.stream.synchronize(); }));
      EXPECT_TRUE(throws(ErrorCode::kMismatch, words[1], [&] { rank->check(); }));
    }
  };
  expect_mismatch(sum, [&](Rank& r) { r->all_reduce(longer, kSum, r.stream); }, {"111", "222"});
  expect_mismatch(sum, [&](Rank& r) { r->all_reduce(floats, kSum, r.stream); },
                  {"uint32", "float32"});
  expect_mismatch(sum, [&](Rank& r) { r->all_reduce(other, ReduceOp::kMax, r.stream); },
                  {"sum", "max"});
  expect_mismatch(sum, [&](Rank& r) { r->broadcast(other, 0, r.stream); }, {"reduce", "broadcast"});
  expect_mismatch([&](Rank& r) { r->broadcast(usual, 0, r.stream); },
                  [&](Rank& r) { r->broadcast(other, 1, r.stream); }, {"rank 0", "rank 1"});
  expect_mismatch([&](Rank& r) { r->send(usual, 1, r.stream); },
                  [&](Rank& r) { r->receive(longer, 0, r.stream); }, {"111", "222"});
  EXPECT_TRUE(holds(client.stream, usual, 1));
}

TEST_P(RankFailures, AKilledRankHoldsTheStreamUntilTheCommunicatorIsDestroyed) {
  const CommunicatorId id = CommunicatorId::generate();
  Peer victim([&](const Line& line) {
    const Communicator communicator(Session(options()), id, 1, 2);
    line.await();
  });
  const Client client(options());
  Rank rank{Stream(client.session), Communicator(client.session, id, 0, 2, kPatience)};
  const Tensor gradient = client.filled(100, 1);
  Event behind(client.session);
  rank->all_reduce(gradient, kSum, rank.stream);
  client.triple_and_add(rank.stream, gradient, 1);
  rank.stream.record(behind);
  rank->check();
  victim.kill();

  EXPECT_TRUE(throws(ErrorCode::kPeerFailed, "rank 1", [&] { rank.stream.synchronize(); }));
  EXPECT_ERROR(kPeerFailed, rank->check());
  EXPECT_ERROR(kPeerFailed, behind.synchronize());
  EXPECT_ERROR(kPeerFailed, client.session.synchronize());
  EXPECT_ERROR(kPeerFailed, rank.stream.download<std::uint32_t>(gradient));
  EXPECT_TRUE(holds(client.stream, gradient, 1));

  rank.communicator.reset();
  EXPECT_TRUE(holds(rank.stream, gradient, 4));
}

TEST_P(RankFailures, AFailureReachesAStreamThatWaitsForTheHeldOne) {
  const Client client(options());
  std::vector<Rank> ranks = make_ranks(client.session, 2);
  // Destroying it waits for the session's streams, which must not hang either.
  const PinnedBuffer pinned(client.session, 100);
  Event reduced(client.session);
  ranks[0]->all_reduce(client.filled(1, 1), kSum, ranks[0].stream);
  ranks[0].stream.record(reduced);
  client.stream.wait(reduced);
  ranks[1].communicator.reset();
  EXPECT_ERROR(kPeerFailed, client.stream.synchronize());
}

TEST_P(RankFailures, AFailureWakesACallerThatWaitsForRoomInTheStream) {
  const Client client(options());
  std::vector<Rank> ranks = make_ranks(client.session, 2);
  const Tensor value = client.filled(1, 1);
  ranks[0]->all_reduce(value, kSum, ranks[0].stream);
  in_threads(2, [&](int thread) {
    if (thread == 0) {
      EXPECT_TRUE(throws(ErrorCode::kPeerFailed, "", [&] {
        for (int i = 0; i < 5000; ++i) ranks[0].stream.fill(value, i);
      }));
    } else {
      client.dawdle(client.stream);
      client.stream.synchronize();
      ranks[1].communicator.reset();
    }
  });
}

TEST_P(RankFailures, ARankThatLeavesFailsOnlyWhatItNeverQueued) {
  for (const bool killed : {false, true}) {
    SCOPED_TRACE(killed ? "killed" : "exits");
    const CommunicatorId id = CommunicatorId::generate();
    Peer leaver([&](const Line& line) {
      const Client child(options());
      Communicator communicator(child.session, id, 1, 2);
      const Tensor tensor = child.filled(kMiB, 10);
      communicator.all_reduce(tensor, kSum, child.stream);
      child.triple_and_add(child.stream, tensor, 1);
      communicator.send(tensor, 0, child.stream);
      line.notify();
      line.await();
    });
    const Client client(options());
    Communicator communicator(client.session, id, 0, 2, kPatience);
    leaver.await();
    if (killed) {
      leaver.kill();
    } else {
      leaver.notify();
      leaver.finish();
    }
    const Tensor tensor = client.filled(kMiB, 1);
    communicator.all_reduce(tensor, kSum, client.stream);
    EXPECT_TRUE(holds(client.stream, tensor, 11));
    communicator.receive(tensor, 1, client.stream);
    EXPECT_TRUE(holds(client.stream, tensor, 34));
    EXPECT_ERROR(kPeerFailed, communicator.barrier(client.stream));
    EXPECT_TRUE(sessions_become(client.session, 1));
  }
}

TEST_P(RankFailures, RanksThatAllDieWhileWaitingLeaveNothingBehind) {
  const Session observer(options());
  const CommunicatorId id = CommunicatorId::generate();
  const auto wait_for_the_other = [&](int rank) {
    return [&, rank](const Line& line) {
      const Client child(options());
      Communicator communicator(child.session, id, rank, 2);
      communicator.receive(child.filled(kMiB, 0), 1 - rank, child.stream);
      line.notify();
      line.await();
    };
  };
  Peer first(wait_for_the_other(0));
  Peer second(wait_for_the_other(1));
  first.await();
  second.await();
  first.kill();
  second.kill();
  EXPECT_TRUE(sessions_become(observer, 1));
  EXPECT_TRUE(broker_memory_becomes(observer, 0));
}

}  // namespace
}  // namespace ctxbroker::test
