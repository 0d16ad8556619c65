#include "broker/server.hpp"

#include <fcntl.h>
#include <sys/syscall.h>

#include <csignal>
#include <set>

#include "broker/log.hpp"
#include "ipc/admin.hpp"

namespace ctxbroker::broker {
namespace {

using namespace std::chrono_literals;

/// The GPU does not say whose work faulted, so all that was running is suspect.
std::string blame(const std::vector<const Tenant*>& suspects) {
  constexpr std::size_t kListed = 8;
  if (suspects.empty()) return "";
  if (suspects.size() == 1) return " in " + suspects[0]->describe_work();
  std::string names;
  for (std::size_t i = 0; i < std::min(suspects.size(), kListed); ++i) {
    names += (i > 0 ? ", " : "") + suspects[i]->process();
  }
  if (suspects.size() > kListed) names += ipc::text(" and ", suspects.size() - kListed, " more");
  return " in the work of one of " + names;
}

}  // namespace

Server::Server(ipc::Socket supervisor, Driver& driver, const Options& options,
               links::NetworkOptions network)
    : orphan_timeout_(in_milliseconds(options.orphan_seconds)),
      shared_(driver, std::move(network)),
      supervisor_(
          loop_, std::move(supervisor), [this](Memo memo) { obey(std::move(memo)); },
          [this] {
            const Failure reason(Code::kBrokerGone, "the broker (pid ", supervisor_pid_,
                                 ") has died; open a new session");
            for (const auto& [number, client] : clients_) client.tenant->mailbox()->fail(reason);
            _exit(1);
          }) {
  if (options.replay != "auto")
    shared_.replay = options.replay == "always" ? Replay::kAlways : Replay::kNever;
}

void Server::run() {
  const ipc::Device& device = shared_.driver.device();
  supervisor_.send(
      {.kind = Memo::Kind::kReady, .value = device.memory_bytes, .text = device.name.get()});
  loop_.run();
  log(Severity::kInfo, "served ", past_launches_, " launches, ", shared_.replayed_launches.load(),
      " of them in replayed graphs");
}

void Server::obey(Memo memo) {
  switch (memo.kind) {
    case Memo::Kind::kAdmit:
      return greet(memo.number, ipc::Socket(std::move(memo.fd)));
    case Memo::Kind::kEvict:
      return evict(memo.number, static_cast<int>(memo.value));
    case Memo::Kind::kCount:
      return send_census(memo.number);
    case Memo::Kind::kStop:
      return stop(memo.text);
    default:
      return;
  }
}

void Server::greet(std::uint64_t number, ipc::Socket socket) {
  Client& client = clients_.emplace(number, Client{std::move(socket)}).first->second;
  ipc::Welcome welcome{.greeting = ipc::own_greeting(supervisor_pid_),
                       .device = shared_.driver.device()};
  ipc::Fd memory;
  try {
    if (client.socket.fd() < 0) throw Failure::system("take a client's socket", EMFILE);
    memory = admit(number, client, client.socket.receive().value_or(ipc::Message()));
    supervisor_.send({.kind = Memo::Kind::kBegan,
                      .number = number,
                      .fd = ipc::Fd(fcntl(memory.get(), F_DUPFD_CLOEXEC, 0))});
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
  const auto terms = ipc::take<ipc::Hello>(bytes);
  const pid_t visible_pid = client.socket.peer().pid;
  ipc::Fd memory = ipc::create_shared_memory("ctxbroker-session", sizeof(ipc::Control));
  client.tenant = std::make_shared<Tenant>(
      shared_, number, visible_pid != 0 ? visible_pid : terms.opening.greeting.pid, terms,
      std::make_shared<Mailbox>(memory));

  const auto on_death = [this, &client] {
    client.session->close();
    detach(client);
  };
  client.handles = {loop_.on_hang_up(client.socket.fd(), on_death)};
  // A forked child may keep the socket open after the client has died.
  client.process = std::move(hello.fd);
  if (client.process) client.handles.push_back(loop_.on_readable(client.process.get(), on_death));
  client.followed = shared_.pending_frees.follow(client.tenant->account(), client.socket.fd(),
                                                 client.process.get());

  const auto on_end = [=, this, name = client.tenant->name()](const FailureRef& fault) {
    loop_.post([=, this] {
      if (fault) return report_fault(*fault);
      log(Severity::kInfo, name, " ended");
      remove(number);
    });
  };
  client.session = std::make_unique<Session>(shared_, client.socket, *client.tenant, on_end);
  ++shared_.sessions;
  log(Severity::kInfo, client.tenant->name(), " began");
  return memory;
}

void Server::evict(std::uint64_t number, int signal) {
  const auto found = clients_.find(number);
  if (found == clients_.end() || !found->second.attached) return;
  Client& client = found->second;
  log(Severity::kWarning, client.tenant->name(), " was killed on request");
  if (client.process) {
    syscall(SYS_pidfd_send_signal, client.process.get(), signal, nullptr, 0);
  } else if (const pid_t pid = client.socket.peer().pid; pid > 0) {
    kill(pid, signal);
  }
  client.session->stop(Failure(Code::kBrokerGone, "this session was ended by `ctxbroker kill`"));
  detach(client);
}

void Server::detach(Client& client) {
  client.attached = false;
  watch_orphan(client, client.tenant->progress(), ipc::Clock::now());
}

void Server::watch_orphan(Client& client, std::uint64_t progress, ipc::Clock::time_point since) {
  const auto look = [=, this, &client] {
    const Tenant& tenant = *client.tenant;
    // In a call, its work may have ended unseen. Or the call waits for its own runaway kernel.
    const std::chrono::milliseconds limit = orphan_timeout_ * (tenant.calling() ? 10 : 1);
    // Work that is parked for live peers takes nothing from them, however long it waits.
    if (!tenant.running() || tenant.progress() != progress) {
      watch_orphan(client, tenant.progress(), ipc::Clock::now());
    } else if (ipc::Clock::now() - since < limit) {
      watch_orphan(client, progress, since);
    } else {
      give_up(Code::kLaunchTimeout,
              ipc::text(tenant.describe_work(), " still ran ",
                        std::chrono::duration<double>(limit).count(),
                        " s after its client had gone, and only a restart can end it"));
    }
  };
  client.handles.clear();
  if (orphan_timeout_ > 0ms) client.handles = {loop_.after(orphan_timeout_ / 8 + 1ms, look)};
}

void Server::remove(std::uint64_t number) {
  if (const Client& client = clients_.at(number); client.session) {
    --shared_.sessions;
    past_launches_ += client.tenant->report().launches;
  }
  clients_.erase(number);
  supervisor_.send({.kind = Memo::Kind::kEnded, .number = number});
  if (exit_timer_ && clients_.empty()) loop_.stop();
}

void Server::send_census(std::uint64_t number) try {
  ipc::Census census{.device_bytes = shared_.account->bytes(),
                     .launches = past_launches_,
                     .replayed_launches = shared_.replayed_launches,
                     .refusals = shared_.refusals.table()};
  const std::size_t size = sizeof census + clients_.size() * sizeof(ipc::ClientReport);
  ipc::Fd memory = ipc::create_shared_memory("ctxbroker-census", size);
  const ipc::Segment segment(memory, size);
  auto* next = static_cast<std::byte*>(segment.data()) + sizeof census;
  std::set<pid_t> processes;
  for (const auto& [session, client] : clients_) {
    ipc::ClientReport report = client.tenant->report();
    report.attached = client.attached;
    if (client.attached) processes.insert(report.pid);
    census.launches += report.launches;
    next = std::ranges::copy(ipc::bytes_of(report), next).out;
  }
  census.contexts_spared = std::max<std::size_t>(processes.size(), 1) - 1;
  std::memcpy(segment.data(), &census, sizeof census);
  supervisor_.send(
      {.kind = Memo::Kind::kCensus, .number = number, .value = size, .fd = std::move(memory)});
} catch (const Failure& failure) {
  log(Severity::kWarning, "cannot report on the clients: ", failure.what());
}

void Server::stop(const std::string& reason) {
  for (const auto& [number, client] : clients_) {
    client.session->stop(Failure(Code::kBrokerGone, reason));
  }
  exit_timer_ = loop_.after(5s, [] {
    log(Severity::kWarning, "exiting with work still running");
    _exit(0);
  });
  if (clients_.empty()) loop_.stop();
}

void Server::report_fault(const Failure& fault) {
  std::vector<const Tenant*> suspects;
  for (const auto& [number, client] : clients_) {
    if (client.tenant->running()) suspects.push_back(client.tenant.get());
  }
  give_up(fault.code(), ipc::text("the GPU faulted (", fault.what(), ')', blame(suspects)));
}

void Server::give_up(Code code, const std::string& cause) {
  supervisor_.send(
      {.kind = Memo::Kind::kFailed, .value = static_cast<std::uint64_t>(code), .text = cause});
}

}  // namespace ctxbroker::broker
