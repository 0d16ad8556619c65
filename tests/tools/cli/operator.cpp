#include "tests/tools/cli/operator.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <iostream>

#include "ipc/handshake.hpp"

namespace ctxbroker::test {

std::string Operator::output(const Words& arguments, int status, const Words& environment) const {
  const Outcome outcome = run(ctxbroker(arguments), environment);
  EXPECT_EQ(outcome.status, status) << outcome.out << outcome.err;
  return outcome.out;
}

json Operator::report(Words arguments, int status, const Words& environment) const {
  arguments.emplace_back("--json");
  return json::parse(output(arguments, status, environment));
}

Process Operator::start(const std::function<void()>& body) {
  Process child = Process::fork(body);
  EXPECT_TRUE(
      eventually([&] { return child.out().ends_with("staying\n") || !alive(child.pid()); }));
  EXPECT_TRUE(alive(child.pid())) << child.out() << child.err();
  return child;
}

void Operator::stay() {
  std::cout << "staying" << std::endl;
  for (;;) pause();
}

Process Operator::client(const Words& environment) {
  return start([&] {
    Words kept = environment;
    for (std::string& entry : kept) putenv(entry.data());
    const Session session;
    stay();
  });
}

Process Operator::future_broker(const std::string& id) const {
  Process broker = Process::fork([&] {
    ASSERT_EQ(chdir(socket_folder().c_str()), 0);
    sockaddr_un address{.sun_family = AF_UNIX, .sun_path = "listening"};
    const int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    ASSERT_EQ(bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address), 0);
    ASSERT_EQ(listen(listener, 8), 0);
    std::filesystem::rename("listening", id + ".sock");
    ipc::Greeting greeting{.protocol = 999, .pid = getpid()};
    greeting.release.set("9.9.9");
    for (;;) send(accept(listener, nullptr, nullptr), &greeting, sizeof greeting, MSG_NOSIGNAL);
  });
  EXPECT_TRUE(eventually([&] { return exists(sockets() / (id + ".sock")); }));
  return broker;
}

std::string Operator::version_teller() { return built("test-bin/libversion_teller.so"); }

}  // namespace ctxbroker::test
