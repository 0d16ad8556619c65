// Many clients, many objects, and what lies past the limits.
#include <sys/resource.h>
#include <sys/wait.h>

#include <iostream>
#include <thread>

#include "test_kernels.hpp"
#include "tests/operations/support.hpp"

namespace ctxbroker::test {
namespace {

using namespace std::chrono_literals;

using Scale = OwnBroker;
CTXBROKER_ON_EVERY_DRIVER(Scale);
using HostScale = OwnBroker;
CTXBROKER_ON_HOST_DRIVER(HostScale);

void limit_open_files(rlim_t count) {
  const rlimit files{count, count};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &files), 0);
}

/// Processes that connect all at once, check a result, and stay until this is destroyed.
class Crowd {
 public:
  Crowd(const SessionOptions& options, int size) {
    EXPECT_EQ(pipe(start_.data()) + pipe(done_.data()) + pipe(end_.data()), 0);
    for (int i = 0; i < size; ++i) {
      if (members_.emplace_back(fork()) == 0) attend(options, static_cast<std::uint32_t>(i));
    }
    for (const int fd : {start_[0], start_[1], done_[1], end_[0]}) close(fd);
    for (int i = 0; i < size; ++i) EXPECT_EQ(read_byte(done_[0]), 'y');
  }
  Crowd(const Crowd&) = delete;
  ~Crowd() {
    for (const int fd : {done_[0], end_[1]}) close(fd);
    for (const pid_t member : members_) waitpid(member, nullptr, 0);
  }

 private:
  static char read_byte(int fd) {
    char byte = 0;
    std::ignore = read(fd, &byte, 1);
    return byte;
  }

  [[noreturn]] void attend(const SessionOptions& options, std::uint32_t value) const {
    for (const int fd : {start_[1], end_[1]}) close(fd);
    read_byte(start_[0]);
    try {
      const Session session(options);
      const Tensor tensor = filled(session, session.stream(), 100, value);
      std::ignore = write(done_[1], holds(session.stream(), tensor, value) ? "y" : "n", 1);
      read_byte(end_[0]);
    } catch (const Error& error) {
      std::cerr << error.what() << std::endl;
      std::ignore = write(done_[1], "n", 1);
    }
    _exit(0);
  }

  std::array<int, 2> start_{}, done_{}, end_{};
  std::vector<pid_t> members_;
};

TEST_P(Scale, TwoHundredFiftySixClientsAttachAtOnceWithTheUsualLimitOnFiles) {
  in_processes(1, [](int) {
    limit_open_files(1024);
    const Crowd crowd(options(), 256);
    const BrokerStatus broker = list_brokers().at(0);
    EXPECT_EQ(broker.clients.size(), 256U);
    EXPECT_EQ(broker.contexts_spared, 255U);
  });
}

struct Cost {
  double milliseconds, mib;
};

/// Makes, uses and destroys the usual objects of a job, `times` over and all at once.
Cost cost_of_objects(const SessionOptions& options, int times) {
  const Session observer(options);
  const BrokerStatus broker = status_of(observer);
  const double before = usage_of(broker).heap_mib;
  const Clock::time_point start = Clock::now();
  double mib = 0;
  {
    const Session session(options);
    std::vector<Module> modules;
    std::vector<Stream> streams;
    std::vector<Buffer> buffers;
    std::vector<Event> events;
    for (int i = 0; i < 20 * times; ++i) modules.emplace_back(session, test_kernels());
    for (int i = 0; i < 32 * times; ++i) streams.emplace_back(session);
    for (int i = 0; i < 1000 * times; ++i) {
      Stream& stream = streams[i % streams.size()];
      stream.fill(buffers.emplace_back(session, 4096), i);
      stream.record(events.emplace_back(session));
    }
    session.synchronize();
    EXPECT_TRUE(holds(session.stream(), buffers.back(), 1000 * times - 1));
    mib = usage_of(broker).heap_mib - before + static_cast<double>(session.memory().session) / kMiB;
  }
  while (observer.memory().sessions > 1) std::this_thread::sleep_for(100us);
  const Cost cost{milliseconds_since(start), mib};
  stop_broker(broker, true);
  return cost;
}

TEST_P(HostScale, MemoryGrowsNoFasterThanTheObjects) {
  const auto least = [](int times) {
    Cost best = cost_of_objects(options(), times);
    for (int i = 0; i < (long_run() ? 6 : 0); ++i) {
      const Cost cost = cost_of_objects(options(), times);
      best = {std::min(best.milliseconds, cost.milliseconds), std::min(best.mib, cost.mib)};
    }
    std::cout << times << " times: " << best.milliseconds << " ms, " << best.mib << " MiB\n";
    return best;
  };
  const Cost usual = least(1);
  const Cost tenfold = least(10);
  print_figure("time for ten times the objects", tenfold.milliseconds / usual.milliseconds);
  print_figure("memory for ten times the objects", tenfold.mib / usual.mib);
  // The margin is for whole pages and slabs.
  EXPECT_TRUE(kSanitized || tenfold.mib <= 11 * usual.mib) << tenfold.mib << ", " << usual.mib;
}

TEST_P(HostScale, ASessionPastTheLimitIsRefusedAndTheOthersGoOn) {
  in_processes(1, [](int) {
    limit_open_files(200);
    std::vector<Session> sessions{Session(options())};
    const std::uint64_t limit = status_of(sessions[0]).max_sessions;
    EXPECT_EQ(limit, 50U);
    while (sessions.size() < limit) sessions.emplace_back(options());
    EXPECT_TRUE(throws(ErrorCode::kLimit, "ulimit", [] { Session{options()}; }));
    EXPECT_EQ(status_of(sessions[0]).clients.size(), limit);
    sessions.pop_back();
    EXPECT_TRUE(eventually([&] { return status_of(sessions[0]).clients.size() < limit; }));
    expect_service(options());
  });
}

TEST_P(HostScale, AStreamPastTheLimitIsRefusedAndTheOthersGoOn) {
  const Session session(options());
  std::vector<Stream> streams;
  while (streams.size() < 16'383) streams.emplace_back(session);
  EXPECT_TRUE(throws(ErrorCode::kLimit, "16384 streams", [&] { Stream{session}; }));
  EXPECT_TRUE(holds(streams.back(), filled(session, streams.back(), 1, 3), 3));
}

TEST_P(HostScale, SixtyFourIdleClientsLetTheBrokerSleep) {
  const Crowd crowd(options(), 64);
  const BrokerStatus broker = list_brokers().at(0);
  const auto over = [&](Clock::duration time) {
    const Usage before = usage_of(broker);
    std::this_thread::sleep_for(time);
    const Usage after = usage_of(broker);
    return Usage{.cpu_seconds = after.cpu_seconds - before.cpu_seconds,
                 .wake_ups = after.wake_ups - before.wake_ups};
  };
  EXPECT_TRUE(eventually([&] {
    const Usage used = over(500ms);
    return used.wake_ups < 32 && used.cpu_seconds < 0.05;  // A thread that spins never wakes up.
  }));
  if (long_run()) print_figure("% of a core for 64 idle clients", 100 * over(10s).cpu_seconds / 10);
}

}  // namespace
}  // namespace ctxbroker::test
