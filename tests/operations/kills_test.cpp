// Clients killed at random points, beside a bystander that checks its results.
#include <sys/wait.h>

#include <csignal>
#include <iostream>
#include <random>

#include "tests/operations/support.hpp"

namespace ctxbroker::test {
namespace {

constexpr std::size_t kWords = 300;

/// Works until SIGUSR1.
void bystand(const SessionOptions& options, const Line& line) {
  static std::atomic<bool> stop = false;
  std::signal(SIGUSR1, [](int) { stop = true; });
  const Client client(options);
  std::vector<Rank> ranks = make_ranks(client.session, 2);
  line.send(getpid());
  std::uint32_t round = 0;
  for (; !stop && !testing::Test::HasFailure(); ++round) {
    std::vector<Tensor> values;
    for (Rank& rank : ranks) {
      values.push_back(
          filled(client.session, rank.stream, round % 16 == 0 ? 300'000 : kWords, round));
      client.triple_and_add(rank.stream, values.back(), 1);
      rank->all_reduce(values.back(), ReduceOp::kSum, rank.stream);
    }
    EXPECT_TRUE(holds(ranks[round % 2].stream, values[round % 2], 6 * round + 2));
    usleep(1000);
  }
  line.send(round);
  line.await();
}

class Kills : public OwnBroker {
 protected:
  /// What a victim does. It calls `ready` when it may be killed, and never returns.
  using Life = std::function<void(const Session&, const std::function<void()>& ready)>;

  void spawn(
      const Life& life, const std::function<void()>& meanwhile = [] {}) {
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    victim_ = fork();
    if (victim_ == 0) {
      setpgid(0, 0);
      try {
        life(Session(options()), [&] { std::ignore = write(ends[1], "", 1); });
      } catch (const std::exception& error) {
        std::cerr << "a victim failed: " << error.what() << std::endl;
      }
      _exit(1);
    }
    close(ends[1]);
    meanwhile();
    char ready = 0;
    EXPECT_EQ(read(ends[0], &ready, 1), 1);
    close(ends[0]);
  }

  void kill_soon() {
    usleep(random_() % 1500);
    const Clock::time_point start = Clock::now();
    kill(victim_, SIGKILL);
    const auto attached = [&](const ClientStatus& client) {
      return client.pid == victim_ && client.attached;
    };
    while (std::ranges::any_of(list_brokers().at(0).clients, attached)) {
      ASSERT_LT(Clock::now() - start, kPatience);
    }
    delays_.push_back(milliseconds_since(start));
    int status = 0;
    waitpid(victim_, &status, 0);
    EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    kill(-victim_, SIGKILL);
  }

  void while_starting() {
    victim_ = fork();
    if (victim_ == 0) {
      for (;;) Client{options()};
    }
    kill_soon();
  }

  void while_writing(bool with_child) {
    spawn([&](const Session& session, const auto& ready) {
      const Bytes bytes(60'000);
      if (with_child && fork() == 0) pause();
      for (ready();;) session.stream().upload(Buffer(session, bytes.size()), bytes);
    });
    kill_soon();
  }

  void in_a_collective(const Session& own) {
    const CommunicatorId id = CommunicatorId::generate();
    std::optional<Communicator> rank;
    spawn(
        [&](const Session& session, const auto& ready) {
          Communicator other(session, id, 1, 2);
          const Tensor ones = filled(session, session.stream(), kWords, 1);
          const Tensor sum(session, DType::kUint32, {kWords});
          for (ready();; usleep(50)) other.all_reduce(ones, sum, ReduceOp::kSum, session.stream());
        },
        [&] { rank.emplace(own, id, 0, 2); });
    Stream stream(own);
    std::vector<Tensor> values;
    std::vector<Event> ends;
    for (int i = 0; i < 16; ++i) {
      rank->all_reduce(values.emplace_back(filled(own, stream, kWords, 5)), ReduceOp::kSum, stream);
      stream.record(ends.emplace_back(own));
    }
    kill_soon();
    // Each is either whole, or reported as failed.
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (throws(ErrorCode::kPeerFailed, "rank 1 died", [&] { ends[i].synchronize(); })) break;
      EXPECT_TRUE(holds(own.stream(), values[i], 6));
    }
  }

  void holding_a_tensor(const Session& own) {
    std::optional<Buffer> lent(std::in_place, own, 3 * kMiB);
    own.stream().fill(*lent, 9U);
    own.synchronize();
    spawn([handle = lent->ipc_handle()](const Session& session, const auto& ready) {
      const Buffer held = Buffer::open(session, handle);
      const Buffer copy(session, 4096);
      for (ready();; usleep(20)) session.stream().copy(copy, held.span().subspan(0, 4096));
    });
    if (random_() % 2 == 0) lent.reset();
    kill_soon();
    if (lent) {
      EXPECT_TRUE(holds(own.stream(), lent->span().subspan(0, 4096), 9));
    }
  }

  void lending_tensors(const Session& own) {
    TensorQueue queue(own, "lent");
    spawn([](const Session& session, const auto& ready) {
      TensorQueue same(session, "lent");
      ready();
      for (std::uint32_t i = 0;; ++i) {
        same.push(filled(session, session.stream(), kWords, i), session.stream());
      }
    });
    kill_soon();
    EXPECT_TRUE(sessions_become(own, 2));
    for (std::uint32_t i = 0; const auto tensor = queue.try_pop(own.stream()); ++i) {
      EXPECT_TRUE(holds(own.stream(), *tensor, i));
    }
  }

  void storm(const Session& own, int kills) {
    for (int i = 0; i < kills && !HasFailure(); ++i) {
      switch (i % 6) {
        case 0:
          while_starting();
          break;
        case 1:
        case 2:
          while_writing(i % 6 == 2);
          break;
        case 3:
          in_a_collective(own);
          break;
        case 4:
          holding_a_tensor(own);
          break;
        default:
          lending_tensors(own);
      }
    }
    EXPECT_TRUE(sessions_become(own, 2));
  }

  std::mt19937 random_{6};
  pid_t victim_ = 0;
  std::vector<double> delays_;
};
CTXBROKER_ON_EVERY_DRIVER(Kills);

TEST_P(Kills, HarmNoBystanderAndLeakNothing) {
  Peer bystander([](const Line& line) { bystand(options(), line); });
  const auto bystander_pid = bystander.receive<pid_t>();
  const Client own(options());
  storm(own.session, 24);  // Threads and pools that are made at first use stay.
  const BrokerStatus broker = status_of(own.session);
  const Usage before = usage_of(broker);

  delays_.clear();
  const int kills = on_gpu() ? 200 : long_run() ? 10'000 : 120;
  storm(own.session, kills);
  ASSERT_FALSE(HasFailure());
  std::ranges::sort(delays_);
  print_figure("ms until 99% of " + std::to_string(kills) + " deaths are noticed",
               delays_[delays_.size() * 99 / 100]);

  kill(bystander_pid, SIGUSR1);
  EXPECT_GT(bystander.receive<std::uint32_t>(), 0U);
  Usage after;
  EXPECT_TRUE(eventually([&] {
    after = usage_of(broker);
    return after.descriptors <= before.descriptors && after.threads <= before.threads &&
           after.mappings <= before.mappings;
  }));
  std::cout << "descriptors " << before.descriptors << " -> " << after.descriptors << ", threads "
            << before.threads << " -> " << after.threads << ", shared mappings " << before.mappings
            << " -> " << after.mappings << '\n';
  const double growth_mib = after.heap_mib - before.heap_mib;
  print_figure("MiB that the broker's heaps grew by", growth_mib);
  EXPECT_TRUE(kSanitized || growth_mib <= 4) << growth_mib;
  bystander.notify();
  bystander.finish();
  EXPECT_TRUE(eventually([&] {
    const MemoryInfo memory = own.session.memory();
    return memory.broker == memory.session && memory.session <= 2 * kMiB;
  }));
  EXPECT_EQ(status_of(own.session).restarts, 0U);
}

}  // namespace
}  // namespace ctxbroker::test
