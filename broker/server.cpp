#include "broker/server.hpp"

#include <csignal>

#include "broker/log.hpp"
#include "ipc/handshake.hpp"

namespace ctxbroker::broker {

using namespace std::chrono_literals;

Server::Server(const ipc::Folder& folder, const ipc::BrokerId& id, Driver& driver,
               std::chrono::milliseconds idle_exit, links::NetworkOptions network)
    : folder_(folder),
      socket_file_(id.file(".sock")),
      idle_exit_(idle_exit),
      shared_(driver, std::move(network)) {
  signals_ = {loop_.on_signal(SIGTERM, [this] { stop("SIGTERM"); }),
              loop_.on_signal(SIGINT, [this] { stop("SIGINT"); })};
  folder_.remove(socket_file_);
  listener_ = ipc::Socket::listen(folder_.short_path(socket_file_));
  listen();
}

void Server::run() {
  note_idleness();
  loop_.run();
}

void Server::listen() {
  accepting_ = loop_.on_readable(listener_->fd(), [this] { accept(); });
}

void Server::accept() {
  try {
    while (std::optional<ipc::Socket> socket = listener_->accept()) {
      if (const uid_t user = socket->peer().uid; user != geteuid()) {
        log(Severity::kWarning, "refused a connection from user ", user);
        continue;
      }
      const std::uint64_t number = next_client_++;
      Client client{std::move(*socket)};
      client.handles = {loop_.on_readable(client.socket.fd(), [=, this] { greet(number); }),
                        loop_.after(30s, [=, this] { remove(number); })};
      clients_.emplace(number, std::move(client));
    }
  } catch (const Failure& failure) {
    // Most likely out of descriptors. The socket stays readable, so pause instead of spinning.
    log(Severity::kWarning, failure.what());
    accepting_ = loop_.after(200ms, [this] { listen(); });
  }
  note_idleness();
}

void Server::greet(std::uint64_t number) {
  Client& client = clients_.at(number);
  std::optional<ipc::Message> hello = client.socket.receive();
  if (!hello) return;
  client.handles.clear();
  ipc::Welcome welcome{.greeting = ipc::own_greeting(getpid()), .device = shared_.driver.device()};
  ipc::Fd memory;
  try {
    if (!hello->bytes.empty()) memory = admit(number, client, std::move(*hello));
  } catch (...) {
    const Failure refusal = Failure::current();
    log(Severity::kWarning, "refused a client: ", refusal.what());
    welcome.code = refusal.code();
    welcome.refusal.set(refusal.what());
  }
  client.socket.send(ipc::bytes_of(welcome), memory);
  if (!client.session) remove(number);
}

ipc::Fd Server::admit(std::uint64_t number, Client& client, ipc::Message hello) {
  Bytes bytes = hello.bytes;
  const auto greeting = ipc::take<ipc::Greeting>(bytes);
  if (greeting.magic != ipc::Greeting().magic) throw Failure(Code::kProtocol, "it is no client");
  if (greeting.protocol != ipc::kProtocolVersion) {
    throw Failure(Code::kVersionMismatch, "it is release ", ipc::printable(greeting.release.get()),
                  " with protocol ", greeting.protocol, ", not ", ipc::kProtocolVersion);
  }
  if (shared_.sessions >= ipc::kMaxSessions) {
    throw Failure(Code::kLimit, "a broker serves at most ", ipc::kMaxSessions,
                  " sessions; use a second broker name");
  }
  ipc::Fd memory = ipc::create_shared_memory("ctxbroker-session", sizeof(ipc::Control));
  const auto on_death = [&client] {
    client.handles.clear();
    client.session->close();
  };
  client.handles = {loop_.on_hang_up(client.socket.fd(), on_death)};
  // A forked child may keep the socket open after the client has died.
  client.process = std::move(hello.fd);
  if (client.process) client.handles.push_back(loop_.on_readable(client.process.get(), on_death));

  const std::string name = ipc::text("session ", number, " (pid ", greeting.pid, ')');
  client.session = std::make_unique<Session>(shared_, client.socket, memory, name,
                                             [=, this](const FailureRef& fault) {
                                               loop_.post([=, this] {
                                                 if (fault) die(*fault);
                                                 log(Severity::kInfo, name, " ended");
                                                 remove(number);
                                               });
                                             });
  ++shared_.sessions;
  log(Severity::kInfo, name, " began");
  return memory;
}

void Server::remove(std::uint64_t number) {
  if (clients_.at(number).session) --shared_.sessions;
  clients_.erase(number);
  note_idleness();
}

void Server::note_idleness() {
  if (!listener_) {
    if (clients_.empty()) loop_.stop();
  } else if (clients_.empty() && idle_exit_ > 0ms) {
    exit_timer_ = loop_.after(idle_exit_, [this] { stop("no client for a while"); });
  } else {
    exit_timer_.reset();
  }
}

void Server::turn_away(const Failure& reason) {
  // First, so that a client that hears of it and connects again finds a new broker.
  folder_.remove(socket_file_);
  accepting_.reset();
  listener_.reset();
  std::erase_if(clients_, [](const auto& entry) { return !entry.second.session; });
  for (auto& [number, client] : clients_) client.session->stop(reason);
}

void Server::stop(const char* cause) {
  if (!listener_) return;
  log(Severity::kInfo, "stopping: ", cause);
  turn_away(
      Failure(Code::kBrokerGone, "the broker was stopped by ", cause, "; open a new session"));
  exit_timer_ = loop_.after(5s, [] {
    log(Severity::kWarning, "exiting with work still running");
    _exit(0);
  });
  note_idleness();
}

void Server::die(const Failure& fault) {
  const Failure reason(fault.code(), "a kernel of one of this broker's clients faulted (",
                       fault.what(), "), which ends all its sessions; open a new one");
  log(Severity::kError, reason.what());
  turn_away(reason);
  _exit(kExitAfterFault);
}

}  // namespace ctxbroker::broker
