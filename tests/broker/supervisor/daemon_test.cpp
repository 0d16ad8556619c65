// The broker as a process: starting, stopping and refusing.
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <iostream>
#include <set>

#include "ipc/folder.hpp"
#include "ipc/handshake.hpp"
#include "ipc/socket.hpp"
#include "tests/support/own_sockets.hpp"
#include "tests/support/sandbox.hpp"

namespace ctxbroker::test {
namespace {

using testing::HasSubstr;

class Daemon : public OwnSockets {
 protected:
  static std::vector<std::string> command() {
    return {built("bin/ctxbrokerd"), "--backend", std::string(name_of(GetParam()))};
  }

  static Process start() {
    Process daemon(command());
    EXPECT_TRUE(eventually(
        [&] { return daemon.err().find("ready") != std::string::npos || !alive(daemon.pid()); }));
    return daemon;
  }
};
CTXBROKER_ON_EVERY_DRIVER(Daemon);

TEST_P(Daemon, ServesInTheForegroundAndStopsCleanlyOnSigterm) {
  Process daemon = start();
  const Session session(options());
  const Buffer buffer(session, 1 << 20);
  session.stream().fill(buffer, 1);
  EXPECT_EQ(session.info().broker_pid, daemon.pid());
  daemon.signal(SIGTERM);
  EXPECT_EQ(daemon.wait().status, 0) << daemon.err();
  EXPECT_THAT(daemon.err(), testing::Not(HasSubstr("still running")));
  EXPECT_TRUE(throws(ErrorCode::kBrokerGone, "SIGTERM", [&] { session.synchronize(); }));
  for (const auto& file : std::filesystem::directory_iterator(sockets()))
    EXPECT_FALSE(file.is_socket());
}

TEST_P(Daemon, RefusesToRunTwice) {
  const Process first = start();
  const Outcome second = run(command());
  EXPECT_EQ(second.status, 1);
  EXPECT_THAT(second.err,
              HasSubstr("already runs on this GPU as pid " + std::to_string(first.pid())));
  EXPECT_EQ(Session(options()).info().broker_pid, first.pid());
}

TEST_P(Daemon, IsStartedOnceBySixtyFourClientsAtOnce) {
  std::vector<Process> clients;
  clients.reserve(64);
  for (int i = 0; i < 64; ++i) {
    clients.push_back(Process::fork([] {
      raise(SIGSTOP);
      const Session session(options());
      const Buffer buffer(session, 4);
      session.stream().fill(buffer, getpid());
      EXPECT_EQ(session.stream().download<int>(buffer).at(0), getpid());
      std::cout << session.info().broker_pid << std::flush;
    }));
    ASSERT_EQ(waitpid(clients.back().pid(), nullptr, WUNTRACED), clients.back().pid());
  }
  for (const Process& client : clients) client.signal(SIGCONT);
  std::set<std::string> pids;
  for (Process& client : clients) {
    ASSERT_EQ(client.wait().status, 0) << client.out() << client.err();
    pids.insert(client.out());
  }
  ASSERT_EQ(brokers().size(), 1U);
  EXPECT_EQ(pids, std::set{std::to_string(brokers()[0])});
}

TEST_P(Daemon, ThatAClientStartedLeavesWhenIdle) {
  setenv("CTXBROKER_IDLE_EXIT", "0.2", 1);
  std::optional<Session> session(options());
  unsetenv("CTXBROKER_IDLE_EXIT");
  const pid_t broker = session->info().broker_pid;
  usleep(400'000);
  EXPECT_EQ(session->memory().sessions, 1U);
  session.reset();
  EXPECT_TRUE(eventually([&] { return !alive(broker); }));
}

TEST_P(Daemon, IsReplacedAfterItWasKilled) {
  const Session old(options());
  const BrokerStatus broker = status_of(old);
  kill(broker.pid, SIGKILL);
  ASSERT_TRUE(eventually([&] { return !alive(broker.pid) && !alive(broker.worker_pid); }));
  EXPECT_TRUE(throws(ErrorCode::kBrokerGone, "has died", [&] { std::ignore = old.memory(); }));
  EXPECT_EQ(Session(options()).memory().sessions, 1U);
}

TEST_P(Daemon, NoticesADeathWhileAForkedChildHoldsTheSocket) {
  const Session observer(options());
  Process client = Process::fork([] {
    const Session session(options());
    const Buffer buffer(session, 8 << 20);
    const pid_t child = fork();
    if (child == 0) sleep(200);
    std::cout << child << std::flush;
    _exit(0);
  });
  const pid_t child = std::stoi(client.wait().out);
  EXPECT_TRUE(eventually([&] { return observer.memory().sessions == 1; }));
  EXPECT_EQ(observer.memory().broker, 0U);
  kill(child, SIGKILL);
}

class HostDaemon : public Sandbox {
 protected:
  static Session connect() { return Session({.backend = Backend::kHost}); }
  static std::string socket_path(const ipc::Folder& folder) {
    return folder.short_path("host-0.default.sock");
  }
};

TEST_F(HostDaemon, ServesClientsThatComeJustAsItLeaves) {
  setenv("CTXBROKER_IDLE_EXIT", "0.02", 1);
  std::set<int> pids;
  for (int pause = 10; pause < 40; ++pause) {
    pids.insert(connect().info().broker_pid);
    usleep(pause * 1000);
  }
  unsetenv("CTXBROKER_IDLE_EXIT");
  EXPECT_GT(pids.size(), 1U);
}

TEST_F(HostDaemon, NamesBadArgumentsInOneLine) {
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases{
      {{"--backend", "rocm"}, "no backend 'rocm'"},
      {{"--backend", "host", "--gpu", "16"}, "no GPU '16'"},
      {{"--backend", "host", "--name", "a/\nb"}, "'a/\\x0ab' cannot name a broker"},
      {{"--idle-exit", "-1"}, "--idle-exit"},
      {{"--gpu", "GPU-nothing"}, "GPU"},
      {{"--frobnicate"}, "--frobnicate"}};
  for (auto [command, cause] : cases) {
    command.insert(command.begin(), built("bin/ctxbrokerd"));
    const Outcome outcome = run(command);
    EXPECT_NE(outcome.status, 0);
    EXPECT_THAT(outcome.err, HasSubstr(cause));
    EXPECT_EQ(std::ranges::count(outcome.err, '\n'), 1) << outcome.err;
  }
}

TEST_F(HostDaemon, TellsAClientThatItsGpuDoesNotExist) {
  EXPECT_TRUE(throws(ErrorCode::kNoDevice, "GPU", [] {
    Session({.backend = Backend::kCuda, .gpu = "GPU-00000000-0000-0000-0000-000000000000"});
  }));
}

TEST_F(HostDaemon, RefusesAClientOfAnotherVersion) {
  const Session session = connect();
  const auto socket = ipc::Socket::connect(socket_path(ipc::Folder())).value();
  socket.send(ipc::bytes_of(ipc::Greeting{.protocol = ipc::kProtocolVersion + 1}));
  const ipc::Message answer = socket.receive(kPatience).value();
  ipc::Bytes bytes = answer.bytes;
  EXPECT_EQ(ipc::take<ipc::Welcome>(bytes).code, ipc::Code::kVersionMismatch);
  EXPECT_FALSE(answer.fd);
  EXPECT_EQ(session.memory().sessions, 1U);
}

TEST_F(HostDaemon, OfAnotherVersionIsNamedByTheClient) {
  const ipc::Socket listener = ipc::Socket::listen(socket_path(ipc::Folder()));
  Process broker = Process::fork([&] {
    std::optional<ipc::Socket> client;
    ASSERT_TRUE(eventually([&] { return (client = listener.accept()).has_value(); }));
    ASSERT_TRUE(client->receive(kPatience));
    ipc::Greeting future{.protocol = 999};
    future.release.set("9.9.9");
    client->send(ipc::bytes_of(future));
  });
  EXPECT_TRUE(throws(ErrorCode::kVersionMismatch, "release 9.9.9 with protocol 999", connect));
  EXPECT_EQ(broker.wait().status, 0);
}

TEST_F(HostDaemon, WorksInAFolderTooDeepForASocketAddress) {
  const std::filesystem::path deep = folder() / std::string(200, 'x');
  setenv("CTXBROKER_DIR", deep.c_str(), 1);
  const Session session = connect();
  std::filesystem::rename(deep, sockets());
  EXPECT_THAT(brokers(), testing::ElementsAre(session.info().broker_pid));
}

TEST_F(HostDaemon, IsNotSoughtInAFolderThatOthersControl) {
  ASSERT_EQ(mkdir(sockets().c_str(), 0700), 0);
  ASSERT_EQ(chmod(sockets().c_str(), 0777), 0);
  EXPECT_TRUE(throws(ErrorCode::kSystem, "chmod 700", connect));
  ASSERT_EQ(chmod(sockets().c_str(), 0700), 0);
  if (chown(sockets().c_str(), geteuid() + 1, 0) == 0) {
    EXPECT_TRUE(throws(ErrorCode::kSystem, "belongs to user", connect));
  }
  std::filesystem::remove(sockets());
  std::filesystem::create_directory_symlink(folder(), sockets());
  EXPECT_TRUE(throws(ErrorCode::kSystem, "link", connect));
}

}  // namespace
}  // namespace ctxbroker::test
