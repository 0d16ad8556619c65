// What a broker tells of itself: reports, metrics, logs and systemd.
#include <poll.h>
#include <sys/prctl.h>
#include <sys/un.h>

#include <csignal>
#include <fstream>

#include "ipc/base/endpoint.hpp"
#include "tests/operations/support.hpp"

namespace ctxbroker::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

using Reports = OwnBroker;
CTXBROKER_ON_HOST_DRIVER(Reports);

constexpr const char* kOddName = "a\n\x1b[2J\"\\\xff";
constexpr const char* kOddNameAsText = "a\\x0a\\x1b[2J\"\\\\xff";

std::string read_all(const ipc::Fd& socket) {
  std::string bytes;
  for (std::array<char, 4096> buffer{};;) {
    pollfd readable{socket.get(), POLLIN};
    poll(&readable, 1, 120'000);
    const ssize_t size = read(socket.get(), buffer.data(), buffer.size());
    if (size <= 0) return bytes;
    bytes.append(buffer.data(), static_cast<std::size_t>(size));
  }
}

std::string fetch(const ipc::Endpoint& server, const std::string& request) {
  const ipc::Fd socket = server.connect();
  pollfd writable{socket.get(), POLLOUT};
  poll(&writable, 1, 120'000);
  send(socket.get(), request.data(), request.size(), MSG_NOSIGNAL);
  return read_all(socket);
}

bool waits_for(const Session& observer, pid_t pid, const std::string& words) {
  return eventually([&] {
    return std::ranges::any_of(status_of(observer).clients, [&](const ClientStatus& client) {
      return client.pid == pid && client.waiting_for == words;
    });
  });
}

TEST_P(Reports, CountWhatEachClientHoldsAndLaunches) {
  Peer other([](const Line& line) {
    const Session session(options());
    line.notify();
    line.await();
  });
  other.await();
  const Client client(options());
  const Buffer buffer(client.session, 6 * kMiB);
  const std::size_t pinned_before = status_of(client.session).clients.at(1).pinned_bytes;
  const PinnedBuffer pinned(client.session, 100 * kMiB);
  for (int i = 0; i < 5; ++i) client.triple_and_add(client.stream, {buffer.data(), 4}, 0);
  client.stream.synchronize();

  const BrokerStatus broker = status_of(client.session);
  EXPECT_EQ(broker.contexts_spared, 1U);
  EXPECT_EQ(broker.device_bytes, 6 * kMiB);
  const ClientStatus& own = broker.clients.at(1);
  EXPECT_EQ(own.pid, getpid());
  EXPECT_THAT(own.command, HasSubstr("operations_test"));
  EXPECT_EQ(own.device_bytes, 6 * kMiB);
  EXPECT_GE(own.pinned_bytes, pinned_before + 100 * kMiB);
  EXPECT_EQ(own.launches, 5U);
  EXPECT_EQ(broker.clients.at(0).launches, 0U);
  other.notify();
  other.finish();
}

TEST_P(Reports, SayWhatAClientWaitsFor) {
  const CommunicatorId id = CommunicatorId::generate();
  Peer waiter([&](const Line& line) {
    const Client client(options());
    line.send(getpid());
    Communicator rank(client.session, id, 0, 2);
    const Tensor value = client.filled(1, 1);
    for (int i = 0; i < 2; ++i) rank.all_reduce(value, ReduceOp::kSum, client.stream);
    client.stream.synchronize();
    std::ignore = TensorQueue(client.session, "q").pop(client.stream);
    line.await();
    client.stream.launch(client.dawdle_kernel, {}, 2000U);
    client.stream.synchronize();
  });
  const auto pid = waiter.receive<pid_t>();
  const Client own(options());
  EXPECT_TRUE(waits_for(own.session, pid, "rank 1 to join"));
  Communicator rank(own.session, id, 1, 2);
  const Tensor value = own.filled(1, 1);
  for (const std::string number : {"1", "2"}) {
    EXPECT_TRUE(waits_for(own.session, pid, "all-reduce " + number + ": rank 1 has not arrived"));
    rank.all_reduce(value, ReduceOp::kSum, own.stream);
  }
  EXPECT_TRUE(waits_for(own.session, pid, "a tensor from a queue"));
  TensorQueue(own.session, "q").push(value, own.stream);
  EXPECT_TRUE(waits_for(own.session, pid, ""));
  waiter.notify();
  EXPECT_TRUE(waits_for(own.session, pid, "the GPU"));
  waiter.finish();
}

TEST_P(Reports, ReachPrometheusWithOddNamesAsText) {
  const ipc::Endpoint loopback{ipc::Endpoint::Family::kIpv4, 0, {127, 0, 0, 1}};
  const ipc::Fd reserved = loopback.bind();
  const ipc::Endpoint server = ipc::Endpoint::of(reserved);
  const Process daemon = start_daemon({"--metrics-port", std::to_string(server.port)});
  Peer client([](const Line& line) {
    prctl(PR_SET_NAME, kOddName);
    const Session session(options());
    const Buffer buffer(session, 4 * kMiB);
    line.notify();
    line.await();
  });
  client.await();

  const std::string page = fetch(server, "GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n");
  EXPECT_THAT(page, AllOf(testing::StartsWith("HTTP/1.1 200 "),
                          HasSubstr("\nctxbroker_ready{gpu=\"0\",broker=\"default\"} 1\n"),
                          HasSubstr(R"(process="a\\x0a\\x1b[2J\"\\\\xff",job_id=""} 4194304)"),
                          Not(HasSubstr("\x1b")), Not(HasSubstr("--gtest"))));
  EXPECT_EQ(list_brokers().at(0).clients.at(0).name, kOddNameAsText);
  EXPECT_THAT(daemon.err(), AllOf(HasSubstr(kOddNameAsText), Not(HasSubstr("\x1b"))));

  EXPECT_THAT(fetch(server, "GET / HTTP/1.1\r\n\r\n"), HasSubstr(" 404 "));
  EXPECT_THAT(fetch(server, "PUT /metrics HTTP/1.1\r\n\r\n"), HasSubstr(" 405 "));
  EXPECT_THAT(fetch(server, std::string(8192, 'x')), HasSubstr(" 400 "));
  const Outcome rival = run({built("bin/ctxbrokerd"), "--backend=host", "--name=rival",
                             "--metrics-port", std::to_string(server.port)});
  EXPECT_THAT(rival.err, HasSubstr("choose another --metrics-port"));
  client.notify();
  client.finish();
}

TEST_P(Reports, ReachSystemd) {
  const ipc::Fd manager(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const std::string path = folder() / "notify";
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  ASSERT_EQ(bind(manager.get(), reinterpret_cast<sockaddr*>(&address), sizeof address), 0);
  const auto next = [&] {
    std::array<char, 2000> buffer{};
    std::ignore = recv(manager.get(), buffer.data(), buffer.size() - 1, 0);
    return std::string(buffer.data());
  };
  Process daemon = start_daemon({}, {"NOTIFY_SOCKET=" + path});
  EXPECT_THAT(next(), testing::StartsWith("READY=1\n"));
  kill(list_brokers().at(0).worker_pid, SIGKILL);
  EXPECT_THAT(next(), testing::StartsWith("STATUS=restarting: "));
  EXPECT_THAT(next(), testing::StartsWith("READY=1\n"));
  daemon.signal(SIGTERM);
  EXPECT_EQ(next(), "STOPPING=1");
  EXPECT_EQ(daemon.wait().status, 0);
}

TEST_P(Reports, OfTheWorkersLibrariesGoToALogThatIsRotated) {
  const Client client(options());
  const BrokerStatus broker = status_of(client.session);
  const std::filesystem::path log = broker.log_file;
  {
    std::ofstream output("/proc/" + std::to_string(broker.worker_pid) + "/fd/1");
    for (int line = 0; line < 150'000; ++line) output << "\x1b[2J" << std::string(100, '0') << '\n';
  }
  stop_broker(status_of(client.session), true);
  for (const char* age : {"", ".1", ".2"}) {
    EXPECT_LT(std::filesystem::file_size(log.string() + age), 5 * kMiB);
  }
  EXPECT_FALSE(std::filesystem::exists(log.string() + ".3"));
  std::string line;
  std::getline(std::ifstream(log.string() + ".1"), line);
  EXPECT_THAT(line, testing::StartsWith("\\x1b[2J"));
}

TEST_P(Reports, OfAPrivateBrokerGoWithIt) {
  SessionOptions own = options();
  own.broker = "private-1";
  std::optional<Session> session(own);
  const BrokerStatus broker = status_of(*session);
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, "it has 1 client", [&] { stop_broker(broker); }));
  session.reset();
  stop_broker(broker);
  EXPECT_TRUE(std::filesystem::is_empty(sockets()));
}

}  // namespace
}  // namespace ctxbroker::test
