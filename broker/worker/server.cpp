#include "broker/worker/server.hpp"

#include <fcntl.h>
#include <sys/syscall.h>

#include <csignal>

#include "broker/base/log.hpp"

namespace ctxbroker::broker {

using namespace std::chrono_literals;

Server::Server(Loop& loop, Timers& timers, ipc::Socket supervisor, Driver& driver,
               const Options& options, remote::NetworkOptions network)
    : loop_(loop),
      timers_(timers),
      orphan_timeout_(in_milliseconds(options.orphan_seconds)),
      worker_(driver, std::move(network), timers),
      supervisor_(
          loop_, std::move(supervisor),
          [this](SupervisorMessage message) { obey(std::move(message)); },
          [this] {
            const Failure reason(Code::kBrokerGone, "the broker (pid ", supervisor_pid_,
                                 ") has died; open a new session");
            for (const auto& [number, client] : clients_)
              client.info().control_writer->fail(reason);
            _exit(1);
          }) {
  if (options.replay != "auto")
    worker_.replay = options.replay == "always" ? ReplayMode::kAlways : ReplayMode::kNever;
}

void Server::run() {
  const ipc::Device& device = worker_.driver.device();
  supervisor_.send({.kind = SupervisorMessage::Kind::kReady,
                    .value = device.memory_bytes,
                    .text = device.name.get()});
  loop_.run();
  log(Severity::kInfo, "served ", past_launches_, " launches, ", worker_.replayed_launches.load(),
      " of them in replayed graphs");
}

void Server::obey(SupervisorMessage message) {
  switch (message.kind) {
    case SupervisorMessage::Kind::kAdmit:
      return greet(message.number, ipc::Socket(std::move(message.fd)));
    case SupervisorMessage::Kind::kEvict:
      return evict(message.number, static_cast<int>(message.value));
    case SupervisorMessage::Kind::kAskForReport:
      return send_report(message.number);
    case SupervisorMessage::Kind::kStop:
      return stop(message.text);
    default:
      return;
  }
}

void Server::greet(std::uint64_t number, ipc::Socket socket) {
  Client& client = clients_.emplace(number, Client{std::move(socket)}).first->second;
  ipc::Fd memory;
  try {
    client.admitted = admit(worker_, number, client.socket);
    memory = std::move(client.admitted.control_memory);
    start_session(number, client);
  } catch (...) {
    const Failure refusal = Failure::current();
    log(Severity::kWarning, "refused a client: ", refusal.what());
    send_refusal(client.socket, supervisor_pid_, refusal);
    return remove(number);
  }
  supervisor_.send({.kind = SupervisorMessage::Kind::kBegan,
                    .number = number,
                    .fd = ipc::Fd(fcntl(memory.get(), F_DUPFD_CLOEXEC, 0))});
  send_welcome(client.socket, supervisor_pid_, worker_.driver.device(), memory);
  log(Severity::kInfo, client.info().name(), " began");
}

void Server::start_session(std::uint64_t number, Client& client) {
  const auto on_death = [this, &client] {
    client.session->close();
    detach(client);
  };
  client.death_watches = {loop_.on_hang_up(client.socket.fd(), on_death)};
  // A forked child may keep the socket open after the client has died.
  if (const ipc::Fd& process = client.admitted.process)
    client.death_watches.push_back(loop_.on_readable(process.get(), on_death));

  const auto on_end = [=, this, name = client.info().name()](const FailureRef& fault) {
    loop_.post([=, this] {
      if (fault) return give_up(fault->code(), describe_fault(*fault, reported_clients()));
      log(Severity::kInfo, name, " ended");
      remove(number);
    });
  };
  client.session = std::make_unique<Session>(worker_, client.socket, client.info(), on_end);
  ++worker_.sessions;
}

void Server::evict(std::uint64_t number, int signal) {
  const auto found = clients_.find(number);
  if (found == clients_.end() || !found->second.attached()) return;
  Client& client = found->second;
  log(Severity::kWarning, client.info().name(), " was killed on request");
  if (const ipc::Fd& process = client.admitted.process) {
    syscall(SYS_pidfd_send_signal, process.get(), signal, nullptr, 0);
  } else if (const pid_t pid = client.socket.peer().pid; pid > 0) {
    kill(pid, signal);
  }
  client.session->stop(Failure(Code::kBrokerGone, "this session was ended by `ctxbroker kill`"));
  detach(client);
}

void Server::detach(Client& client) {
  client.stuck_work_watch = std::make_unique<StuckWorkWatch>(
      timers_, client.info(), orphan_timeout_,
      [this](const std::string& cause) { give_up(Code::kLaunchTimeout, cause); });
  client.death_watches.clear();
}

void Server::remove(std::uint64_t number) {
  if (const Client& client = clients_.at(number); client.session) {
    --worker_.sessions;
    past_launches_ += client.info().kernels.launches();
  }
  clients_.erase(number);
  supervisor_.send({.kind = SupervisorMessage::Kind::kEnded, .number = number});
  if (exit_timer_ && clients_.empty()) loop_.stop();
}

std::vector<ReportedClient> Server::reported_clients() const {
  std::vector<ReportedClient> clients;
  for (const auto& [number, client] : clients_)
    clients.push_back({client.info(), client.attached()});
  return clients;
}

void Server::send_report(std::uint64_t number) try {
  supervisor_.send(make_report(number, worker_, reported_clients(), past_launches_));
} catch (const Failure& failure) {
  log(Severity::kWarning, "cannot report on the clients: ", failure.what());
}

void Server::stop(const std::string& reason) {
  for (const auto& [number, client] : clients_) {
    client.session->stop(Failure(Code::kBrokerGone, reason));
  }
  exit_timer_ = timers_.after(5s, [] {
    log(Severity::kWarning, "exiting with work still running");
    _exit(0);
  });
  if (clients_.empty()) loop_.stop();
}

void Server::give_up(Code code, const std::string& cause) {
  supervisor_.send({.kind = SupervisorMessage::Kind::kFailed,
                    .value = static_cast<std::uint64_t>(code),
                    .text = cause});
}

}  // namespace ctxbroker::broker
