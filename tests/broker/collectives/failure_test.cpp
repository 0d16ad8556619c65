// What goes wrong between brokers, and what each rank is told.
#include <poll.h>

#include <csignal>
#include <optional>
#include <random>

#include "broker/collectives/remote/links/message.hpp"
#include "tests/broker/collectives/spread.hpp"

namespace ctxbroker::test {
namespace {

using namespace std::chrono_literals;
constexpr ReduceOp kSum = ReduceOp::kSum;

struct Rank {
  explicit Rank(int broker) : session(session_on(broker)) { stream.fill(values, 1); }
  Communicator* operator->() { return &communicator.value(); }
  void sum() { (*this)->all_reduce(values, kSum, stream); }
  [[nodiscard]] int first() { return stream.download<int>(values).front(); }

  Session session;
  Stream stream{session};
  Tensor values{session, DType::kInt32, {100}};
  std::optional<Communicator> communicator;
};

class Links : public Sandbox {
 protected:
  Links() { stay_on_loopback(); }

  static std::vector<Rank> join(const std::vector<int>& brokers,
                                const CommunicatorId& id = CommunicatorId::generate()) {
    std::vector<Rank> ranks(brokers.begin(), brokers.end());
    concurrently(ranks.size(), [&](int i) {
      ranks[i].communicator.emplace(ranks[i].session, id, i, static_cast<int>(ranks.size()),
                                    kPatience);
    });
    return ranks;
  }

  static void expect_failure(Rank& rank, ErrorCode code, const std::string& text) {
    EXPECT_TRUE(throws(code, text, [&] { rank.stream.synchronize(); }));
    EXPECT_TRUE(throws(code, text, [&] { rank->check(); }));
  }

  static void expect_a_sum(const std::vector<int>& brokers) {
    std::vector<Rank> ranks = join(brokers);
    for (Rank& rank : ranks) rank.sum();
    for (Rank& rank : ranks) EXPECT_EQ(rank.first(), std::ssize(ranks));
  }
};

TEST_F(Links, ADisagreementReachesEveryBroker) {
  using Call = std::function<void(Rank&)>;
  const std::vector<std::pair<Call, std::string>> odd_calls = {
      {[](Rank& r) { r->all_reduce(r.values.slice(0, 77), kSum, r.stream); }, "77"},
      {[](Rank& r) { r->all_reduce(r.values, ReduceOp::kMax, r.stream); }, "max"},
      {[](Rank& r) { r->all_reduce(Tensor(r.session, DType::kFloat32, {100}), kSum, r.stream); },
       "float32"},
      {[](Rank& r) { r->broadcast(r.values, 1, r.stream); }, "root 1"}};
  for (const auto& [call, word] : odd_calls) {
    for (const int odd : {2, 3}) {
      std::vector<Rank> ranks = join({0, 1, 2, 0});
      for (int i = 0; i < 4; ++i) i == odd ? call(ranks[i]) : ranks[i].sum();
      for (Rank& rank : ranks) expect_failure(rank, ErrorCode::kMismatch, word);
    }
  }
}

TEST_F(Links, ATakenRankOrAnotherSizeIsRefusedOnBothBrokers) {
  const std::array sessions = {session_on(0), session_on(1)};
  for (const bool same_rank : {true, false}) {
    const CommunicatorId id = CommunicatorId::generate();
    concurrently(2, [&](int i) {
      EXPECT_TRUE(throws(ErrorCode::kMismatch, same_rank ? "rank 0 joined twice" : "size as", [&] {
        const Communicator joined(sessions[i], id, same_rank ? 0 : i, same_rank ? 2 : 2 + i,
                                  kPatience);
      }));
    });
  }
}

TEST_F(Links, TheRankThatNeverComesIsNamed) {
  const std::array sessions = {session_on(0), session_on(1)};
  const CommunicatorId id = CommunicatorId::generate();
  concurrently(2, [&](int i) {
    const bool impatient = i == 0;
    EXPECT_TRUE(throws(
        impatient ? ErrorCode::kTimeout : ErrorCode::kPeerFailed,
        impatient ? "rank 1 of 3" : "waiting for rank 1",
        [&] { const Communicator joined(sessions[i], id, 2 * i, 3, impatient ? 4s : kPatience); }));
  });
}

TEST_F(Links, AnIdServesOnce) {
  const CommunicatorId id = CommunicatorId::generate();
  const Session late = session_on(2);
  std::vector<Rank> ranks = join({0, 1}, id);
  EXPECT_TRUE(throws(ErrorCode::kMismatch, "new id",
                     [&] { const Communicator again(ranks[0].session, id, 1, 2, kPatience); }));
  EXPECT_THROW(Communicator(late, id, 1, 2, 2s), Error);
  for (Rank& rank : ranks) rank.sum();
  EXPECT_EQ(ranks[1].first(), 2);
}

TEST_F(Links, ARankThatLeavesFailsOnlyWhatItNeverQueued) {
  std::vector<Rank> ranks = join({0, 1, 1});
  ranks[0].sum();
  ranks[0]->send(ranks[0].values, 2, ranks[0].stream);
  ranks.erase(ranks.begin());
  for (Rank& rank : ranks) rank.sum();
  ranks[1]->receive(ranks[1].values, 0, ranks[1].stream);
  for (Rank& rank : ranks) EXPECT_EQ(rank.first(), 3);
  for (Rank& rank : ranks) {
    rank.sum();
    expect_failure(rank, ErrorCode::kPeerFailed, "rank 0");
  }
}

TEST_F(Links, DeadRanksThatWaitForEachOtherLeaveNothingBehind) {
  std::vector<Rank> ranks = join({0, 1});
  for (int i = 0; i < 2; ++i) {
    ranks[i]->receive(ranks[i].values, 1 - i, ranks[i].stream);
    ranks[i]->send(ranks[i].values, 1 - i, ranks[i].stream);
  }
  ranks.clear();
  for (const int broker : {0, 1}) {
    const Session observer = session_on(broker);
    EXPECT_TRUE(eventually([&] { return observer.memory().broker == 0; }));
  }
}

TEST_F(Links, AKilledBrokerFailsEverySurvivorAndHoldsItsStream) {
  for (int round = 0; round < 5; ++round) {
    std::vector<Rank> ranks = join({0, 1, 2, 1});
    const Tensor sentinel(ranks[0].session, DType::kInt32, {1});
    ranks[0].session.stream().fill(sentinel, 0);
    // The kill lands somewhere among these. The victim's rank never queues the last.
    for (int i = 0; i < 20 * round; ++i) {
      for (Rank& rank : ranks) rank.sum();
    }
    for (const int i : {0, 1, 3}) ranks[i].sum();
    ranks[0].stream.fill(sentinel, 1);
    kill(ranks[2].session.info().broker_pid, SIGKILL);
    for (const int i : {0, 1, 3})
      expect_failure(ranks[i], ErrorCode::kPeerFailed, "the broker of rank 2");
    EXPECT_EQ(ranks[0].session.stream().download<int>(sentinel).front(), 0);
    expect_a_sum({0, 1});
  }
}

TEST_F(Links, ASilentBrokerCountsAsLostAndCanComeBack) {
  setenv("CTXBROKER_LINK_TIMEOUT", "3", 1);
  std::vector<Rank> ranks = join({0, 1, 2});
  unsetenv("CTXBROKER_LINK_TIMEOUT");
  const pid_t silent = status_of(ranks[1].session).worker_pid;
  kill(silent, SIGSTOP);
  for (Rank& rank : ranks) rank.sum();
  for (const int i : {0, 2})
    expect_failure(ranks[i], ErrorCode::kPeerFailed, "the broker of rank 1");
  kill(silent, SIGCONT);
  expect_failure(ranks[1], ErrorCode::kPeerFailed, "was lost");
  expect_a_sum({0, 1, 2});
}

/// Sends `bytes` to the port. Returns false if it is not open, and expects to be hung up on if it
/// is.
bool is_dropped(const ipc::Endpoint& port, ipc::Bytes bytes) {
  const ipc::Fd socket = port.connect();
  pollfd waiting{socket.get(), POLLOUT, 0};
  if (!socket || poll(&waiting, 1, -1) != 1 ||
      send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) <= 0)
    return false;
  waiting.events = POLLIN;
  EXPECT_EQ(poll(&waiting, 1, static_cast<int>(kPatience / 1ms)), 1);
  char answer = 0;
  EXPECT_LE(recv(socket.get(), &answer, 1, 0), 0);
  return true;
}

TEST_F(Links, StrangersAndJunkOnThePortHarmNothing) {
  namespace remote = broker::remote;
  const CommunicatorId id = CommunicatorId::generate();
  ipc::Bytes contents = ipc::Bytes(id.bytes).subspan(8);
  const auto secret = ipc::take<ipc::Token>(contents);
  const auto port = ipc::take<ipc::Endpoint>(contents);
  ASSERT_THAT(port.name(), testing::StartsWith("127.0.0.1:"));

  std::vector<Rank> ranks;
  for (const int broker : {0, 1}) ranks.emplace_back(broker);
  const auto misbehave = [&] {
    std::vector<std::byte> forged;
    ipc::append(forged, ipc::bytes_of(remote::Header{.secret = {secret[0], ~secret[1]},
                                                     .kind = remote::Kind::kEnroll,
                                                     .size = sizeof(remote::Enroll)}));
    ipc::append(forged, ipc::bytes_of(remote::Enroll{.rank = 0, .size = 2}));
    ASSERT_TRUE(eventually([&] { return is_dropped(port, forged); }));
    EXPECT_TRUE(is_dropped(port, ipc::bytes_of(remote::Header{.size = ~0U})));
    std::mt19937 random(1);
    for (int i = 0; i < 50; ++i) {
      std::vector<std::mt19937::result_type> junk(8 + random() % 1000);
      std::ranges::generate(junk, std::ref(random));
      EXPECT_TRUE(is_dropped(port, std::as_bytes(std::span(junk))));
    }
  };
  concurrently(2, [&](int i) {
    if (i == 1) misbehave();
    const ipc::Fd mute = i == 1 ? port.connect() : ipc::Fd();
    ranks[i].communicator.emplace(ranks[i].session, id, i, 2, kPatience);
    ranks[i].sum();
    EXPECT_EQ(ranks[i].first(), 2);
  });
}

}  // namespace
}  // namespace ctxbroker::test
