// What one client can do to the others.
#include <sys/stat.h>

#include <csignal>

#include "ipc/admin.hpp"
#include "ipc/control.hpp"
#include "ipc/folder.hpp"
#include "ipc/protocol.hpp"
#include "ipc/segment.hpp"
#include "ipc/socket.hpp"
#include "tests/operations/support.hpp"

namespace ctxbroker::test {
namespace {

using testing::HasSubstr;

using Neighbours = OwnBroker;
CTXBROKER_ON_HOST_DRIVER(Neighbours);

ipc::Socket connect_by_hand() {
  return ipc::Socket::connect(ipc::Folder().short_path("host-0.default.sock")).value();
}

void expect_all_kinds_of_service(const SessionOptions& options) {
  for (int i = 0; i < 10; ++i) {
    expect_service(options);
    const Session session(options);
    std::vector<Rank> ranks = make_ranks(session, 2);
    const std::array values{filled(session, ranks[0].stream, 10, 1),
                            filled(session, ranks[1].stream, 10, 2)};
    for (const int r : {0, 1}) ranks[r]->all_reduce(values[r], ReduceOp::kSum, ranks[r].stream);
    EXPECT_TRUE(holds(ranks[0].stream, values[0], 3));
    EXPECT_EQ(status_of(session).state, BrokerState::kReady);
  }
}

TEST_P(Neighbours, AStoppedClientHoldsUpOnlyThePeersInItsCollectives) {
  const CommunicatorId id = CommunicatorId::generate();
  Peer stopped([&](const Line& line) {
    const Client client(options());
    Communicator rank(client.session, id, 1, 2);
    const Tensor value = client.filled(10'000, 1);
    static std::atomic<bool> continued = false;
    std::signal(SIGCONT, [](int) { continued = true; });
    line.send(getpid());
    while (!continued) client.stream.upload(value, Words(10'000, 1));
    rank.all_reduce(value, ReduceOp::kSum, client.stream);
    EXPECT_TRUE(holds(client.stream, value, 3));
  });
  const Client peer(options());
  Communicator rank(peer.session, id, 0, 2);
  const auto pid = stopped.receive<pid_t>();
  kill(pid, SIGSTOP);
  const Tensor value = peer.filled(10'000, 2);
  rank.all_reduce(value, ReduceOp::kSum, peer.stream);

  expect_all_kinds_of_service(options());
  Stream other(peer.session);
  EXPECT_TRUE(holds(other, filled(peer.session, other, 10, 7), 7));
  EXPECT_FALSE(peer.stream.done());
  kill(pid, SIGCONT);
  EXPECT_TRUE(holds(peer.stream, value, 3));
  stopped.finish();
}

TEST_P(Neighbours, AClientThatFloodsItsRingHoldsUpNobody) {
  const Session first(options());
  Peer flooder([](const Line& line) {
    const ipc::Socket socket = connect_by_hand();
    socket.send(ipc::bytes_of(ipc::Hello{}));
    const ipc::Segment segment(socket.receive(kPatience).value().fd, sizeof(ipc::Control));
    auto& control = *static_cast<ipc::Control*>(segment.data());
    ipc::RingWriter ring(control.ring);
    const auto send = [&](const auto& command) {
      while (!ring.has_room(sizeof command)) sched_yield();
      ring.push(static_cast<std::uint32_t>(opcode_of(command)), ipc::bytes_of(command), {});
      control.broker_bell.ring();
    };
    send(ipc::StreamOpen{0, 0});
    // It keeps to no window, and reads no reply.
    for (bool told = false; control.failure == ipc::Code::kOk;) {
      send(ipc::EventRecord{.event = 1, .timing = 1});
      send(ipc::MemoryQuery{});
      if (control.replies > 1000 && !std::exchange(told, true)) line.notify();
    }
  });
  flooder.await();
  expect_all_kinds_of_service(options());
  flooder.kill();
}

TEST_P(Neighbours, ConnectionsThatSayNothingOrJunkHoldUpNobody) {
  const Session first(options());
  std::vector<ipc::Socket> connections;
  for (std::size_t size = 0; size < 200; ++size) {
    const ipc::Request stop{{.purpose = ipc::Purpose::kStop}, 1};
    std::vector<std::byte> bytes(sizeof stop + size);
    std::ranges::copy(ipc::bytes_of(stop), bytes.begin());
    connections.push_back(connect_by_hand());
    if (size % 2 == 1) connections.back().send(ipc::Bytes(bytes).first(size));
  }
  expect_all_kinds_of_service(options());
  EXPECT_EQ(status_of(first).pid, first.info().broker_pid);
}

TEST_P(Neighbours, AnotherUsersConnectionIsRefused) {
  if (geteuid() != 0) GTEST_SKIP() << "it takes root to be another user";
  const Process daemon = start_daemon();
  const std::filesystem::path socket = sockets() / "host-0.default.sock";
  for (const auto& path : {folder(), sockets()}) ASSERT_EQ(chmod(path.c_str(), 0755), 0);
  ASSERT_EQ(chmod(socket.c_str(), 0777), 0);
  in_processes(1, [&](int) {
    ASSERT_EQ(seteuid(65534), 0);
    for (const bool session : {true, false}) {
      const ipc::Socket connection = ipc::Socket::connect(socket).value();
      const ipc::Hello hello;
      const ipc::Request stop{{.purpose = ipc::Purpose::kStop}, 1};
      connection.send(session ? ipc::bytes_of(hello) : ipc::bytes_of(stop));
      EXPECT_THAT(connection.receive(kPatience).value().bytes, testing::IsEmpty());
    }
    EXPECT_TRUE(throws(ErrorCode::kSystem, "belongs to user 0", [] { Session{options()}; }));
    EXPECT_TRUE(throws(ErrorCode::kSystem, "belongs to user 0", [] { (void)list_brokers(); }));
    ASSERT_EQ(seteuid(0), 0);
  });
  EXPECT_THAT(daemon.err(), HasSubstr("refused a connection from user 65534"));
  EXPECT_EQ(list_brokers().at(0).sessions_served, 0U);
}

}  // namespace
}  // namespace ctxbroker::test
