#include "broker/supervisor/supervisor.hpp"

#include <fcntl.h>
#include <sys/resource.h>

#include <csignal>
#include <utility>

#include "broker/base/log.hpp"
#include "ipc/control.hpp"
#include "ipc/session_limit.hpp"

namespace ctxbroker::broker {
namespace {

using namespace std::chrono_literals;
using ipc::BrokerState;
using ipc::Code;
using ipc::Failure;

constexpr int kMaxFailedStarts = 5;
constexpr std::chrono::seconds kLongestStart{300};

std::uint64_t open_files_allowed() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  return files.rlim_cur;
}

}  // namespace

Supervisor::Supervisor(Loop& loop, const ipc::Folder& folder, const ipc::BrokerId& id,
                       const Options& options, Loop::Callback on_ready)
    : loop_(loop),
      options_(options),
      worker_arguments_{"--backend=" + options.backend, "--gpu=" + id.gpu(), "--name=" + id.name(),
                        ipc::text("--orphan-timeout=", options.orphan_seconds),
                        "--replay=" + options.replay},
      on_ready_(std::move(on_ready)),
      facts_{.greeting = ipc::own_greeting(getpid()),
             .max_sessions = ipc::sessions_that_fit(open_files_allowed())},
      socket_listener_(loop, folder, id,
                       [this](ipc::Socket socket, ipc::Purpose purpose) {
                         welcome(std::move(socket), purpose);
                       }),
      signals_{loop.on_signal(SIGTERM, [this] { stop("SIGTERM"); }),
               loop.on_signal(SIGINT, [this] { stop("SIGINT"); })} {}

void Supervisor::run() {
  start_worker();
  if (!fatal_) loop_.run();
  if (fatal_) throw Failure(*fatal_);
}

void Supervisor::welcome(ipc::Socket socket, ipc::Purpose purpose) {
  std::erase_if(waiting_, [](const ipc::Socket& old) { return old.hung_up(); });
  if (purpose != ipc::Purpose::kSession) return serve_request(std::move(socket));
  if (clients_.size() + waiting_.size() >= facts_.max_sessions) {
    const bool files = facts_.max_sessions < ipc::kMaxSessions;
    return refuse(socket, Failure(Code::kLimit, "this broker serves at most ", facts_.max_sessions,
                                  " sessions; use a second broker name",
                                  files ? ", or restart it with a higher `ulimit -Hn`" : ""));
  }
  idle_timer_.reset();
  if (facts_.state == BrokerState::kReady) return pass_on(std::move(socket));
  waiting_.push_back(std::move(socket));
}

void Supervisor::pass_on(ipc::Socket socket) {
  ipc::Fd copy(fcntl(socket.fd(), F_DUPFD_CLOEXEC, 0));
  if (!copy) {
    refuse(socket, Failure::system("take another client"));
    return note_idleness();
  }
  const std::uint64_t number = ++facts_.sessions_served;
  clients_.emplace(number, Client{std::move(socket)});
  worker_->send({.kind = SupervisorMessage::Kind::kAdmit, .number = number, .fd = std::move(copy)});
}

void Supervisor::serve_request(ipc::Socket socket) {
  ipc::Answer reply = answer();
  try {
    const ipc::Message message = socket.receive().value_or(ipc::Message());
    ipc::Bytes bytes = message.bytes;
    const auto request = ipc::take<ipc::Request>(bytes);
    if (request.opening.purpose == ipc::Purpose::kReport) {
      return report([asker = std::make_shared<ipc::Socket>(std::move(socket))](
                        const ipc::Answer& found, const ipc::Fd& worker_report) {
        asker->send(ipc::bytes_of(found), worker_report);
      });
    }
    carry_out(request);
  } catch (const Failure& failure) {
    reply.code = failure.code();
    reply.refusal.set(failure.what());
  }
  socket.send(ipc::bytes_of(reply));
  // The end of this process closes it, which tells the asker.
  if (stopping_) std::ignore = fcntl(socket.fd(), F_DUPFD_CLOEXEC, 0);
}

void Supervisor::carry_out(const ipc::Request& request) {
  if (request.opening.purpose == ipc::Purpose::kKill) {
    const auto found = clients_.find(request.session);
    const pid_t pid = found != clients_.end() ? found->second.socket.peer().pid : 0;
    if (found == clients_.end() || (pid != 0 && pid != request.pid)) {
      throw Failure(Code::kNotFound, "session ", request.session, " is over");
    }
    return worker_->send({.kind = SupervisorMessage::Kind::kEvict,
                          .number = request.session,
                          .value = std::uint64_t{request.force != 0 ? SIGKILL + 0U : SIGTERM}});
  }
  std::size_t attached = waiting_.size();
  for (const auto& [number, client] : clients_) attached += client.socket.hung_up() ? 0 : 1;
  if (attached > 0 && request.force == 0) {
    throw Failure(Code::kInvalidValue, "it has ", attached, attached == 1 ? " client" : " clients",
                  "; see `ctxbroker ps`, or stop it with --force");
  }
  stop("`ctxbroker stop`");
}

ipc::Answer Supervisor::answer() const {
  ipc::Answer now = facts_;
  now.worker_pid = worker_ && !worker_failed_ ? worker_->pid() : 0;
  now.milliseconds = static_cast<std::uint64_t>(
      std::chrono::duration_cast<std::chrono::milliseconds>(ipc::Clock::now() - start_).count());
  return now;
}

void Supervisor::report(OnReport on_report) {
  if (facts_.state != BrokerState::kReady) return on_report(answer(), {});
  const std::uint64_t number = ++last_inquiry_;
  inquiries_[number] = {std::move(on_report),
                        loop_.after(1500ms, [=, this] { conclude(number, {}); })};
  worker_->send({.kind = SupervisorMessage::Kind::kAskForReport, .number = number});
}

void Supervisor::conclude(std::uint64_t inquiry, const SupervisorMessage& worker_report) {
  const auto node = inquiries_.extract(inquiry);
  if (!node) return;
  ipc::Answer found = answer();
  if (worker_report.fd) found.report_bytes = worker_report.value;
  if (!worker_report.fd && found.state == BrokerState::kReady)
    found.state = BrokerState::kUnresponsive;
  node.mapped().on_report(found, worker_report.fd);
}

void Supervisor::start_worker() {
  worker_.reset();
  worker_failed_ = false;
  worker_timer_ = loop_.after(kLongestStart, [this] {
    note_failure(Failure(Code::kBrokerGone, "the broker's worker did not start within ",
                         kLongestStart.count(), " s; check nvidia-smi"));
  });
  try {
    worker_ = std::make_unique<WorkerProcess>(
        loop_, worker_arguments_,
        WorkerProcess::Callbacks{
            .on_message = [this](SupervisorMessage message) { hear(std::move(message)); },
            .on_death =
                [this](const std::string& how) {
                  note_failure(Failure(Code::kBrokerGone, "the broker's worker process ", how));
                },
            .on_gone = [this] { note_gone(); }});
  } catch (const Failure& failure) {
    note_failure(failure);
    note_gone();
  }
}

void Supervisor::hear(SupervisorMessage message) {
  if (worker_failed_) return;
  switch (message.kind) {
    case SupervisorMessage::Kind::kReady:
      return note_ready(message);
    case SupervisorMessage::Kind::kBegan:
      try {
        clients_.at(message.number).control.emplace(message.fd, sizeof(ipc::Control));
      } catch (const Failure& failure) {
        log(Severity::kWarning, "session ", message.number,
            " will not be told of a fault's cause: ", failure.what());
      }
      return;
    case SupervisorMessage::Kind::kEnded:
      clients_.erase(message.number);
      return note_idleness();
    case SupervisorMessage::Kind::kReport:
      return conclude(message.number, message);
    case SupervisorMessage::Kind::kFailed:
      if (const auto code = static_cast<Code>(message.value); code != Code::kAssert) {
        return note_failure(Failure(code, message.text));
      }
      return note_failure(Failure(Code::kAssert, message.text,
                                  worker_->assertion().empty() ? "" : ": ",
                                  ipc::printable(worker_->assertion(), 500)));
    default:
      return;
  }
}

void Supervisor::note_ready(const SupervisorMessage& message) {
  if (stopping_) return;
  facts_.state = BrokerState::kReady;
  facts_.device.set(message.text);
  facts_.device_memory_bytes = message.value;
  failed_starts_ = 0;
  worker_timer_.reset();
  if (on_ready_) std::exchange(on_ready_, nullptr)();
  log(Severity::kInfo, "ready: worker ", worker_->pid(), " serves ", message.text);
  systemd_.notify("READY=1\nSTATUS=serving " + message.text);
  for (ipc::Socket& socket : std::exchange(waiting_, {})) pass_on(std::move(socket));
  note_idleness();
}

void Supervisor::note_failure(const Failure& failure) {
  if (std::exchange(worker_failed_, true)) return;
  const bool served = facts_.state == BrokerState::kReady;
  if (!on_ready_) facts_.state = BrokerState::kRestarting;
  idle_timer_.reset();
  tell_clients(Failure(failure.code(), failure.what(),
                       "; that ends every session of this broker, so open a new one"));
  for (const auto& [number, client] : std::exchange(clients_, {})) client.socket.hang_up();
  while (!inquiries_.empty()) conclude(inquiries_.begin()->first, {});
  if (stopping_) return;

  if (served) {
    ++facts_.restarts;
    facts_.last_fault.set(failure.what());
  } else if (on_ready_ || ++failed_starts_ == kMaxFailedStarts) {
    fatal_ = failure;
    socket_listener_.close();
    for (const ipc::Socket& socket : std::exchange(waiting_, {})) refuse(socket, failure);
    return loop_.stop();
  }
  log(Severity::kError, "restarting: ", failure.what());
  systemd_.notify(ipc::text("STATUS=restarting: ", failure.what()));
  if (worker_) worker_->kill();
  // The next one waits for its memory, but not for a process that hangs in the kernel.
  worker_timer_ = loop_.after(30s, [this] { start_worker(); });
}

void Supervisor::note_gone() {
  if (stopping_ || fatal_) return loop_.stop();
  worker_timer_ = loop_.after(failed_starts_ * 500ms, [this] { start_worker(); });
}

void Supervisor::tell_clients(const Failure& reason) const {
  for (const auto& [number, client] : clients_) {
    if (client.control) static_cast<ipc::Control*>(client.control->data())->fail(reason);
  }
}

void Supervisor::note_idleness() {
  if (!clients_.empty() || options_.idle_seconds == 0) return;
  idle_timer_ = loop_.after(in_milliseconds(options_.idle_seconds), [this] { stop("idleness"); });
}

void Supervisor::stop(const char* cause) {
  if (std::exchange(stopping_, true)) return;
  log(Severity::kInfo, "stopping: ", cause);
  systemd_.notify("STOPPING=1");
  // First, so that a client that hears of it and connects again finds a new broker.
  socket_listener_.close();
  waiting_.clear();
  const Failure reason(Code::kBrokerGone, "the broker was stopped by ", cause,
                       "; open a new session");
  tell_clients(reason);  // Here, as the worker may hang.
  if (facts_.state != BrokerState::kReady) return loop_.stop();
  facts_.state = BrokerState::kUnresponsive;
  worker_->send({.kind = SupervisorMessage::Kind::kStop, .text = reason.what()});
  worker_timer_ = loop_.after(10s, [this] { loop_.stop(); });
}

}  // namespace ctxbroker::broker
