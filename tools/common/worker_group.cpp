#include "tools/common/worker_group.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <ctxbroker/error.hpp>
#include <thread>

namespace ctxbroker::tools {
namespace {

using namespace std::chrono_literals;

constexpr auto kPollPeriod = 10ms;
constexpr auto kWaitForCause = 5s;
constexpr std::array kStopSignals{SIGINT, SIGTERM, SIGHUP};
constexpr int kOrphanSignal = SIGUSR1;
constexpr int kExitFailed = 1;
constexpr int kExitPeerFailed = 2;

/// What the signal handlers use. It is complete before the first one is installed.
struct HandlerState {
  std::atomic<int> stop_signal = 0;
  pid_t parent = getpid();
  std::string orphan_message = std::string(program_invocation_short_name) +
                               ": the parent process died, so its workers stop\n";
  Shared<std::atomic<bool>> orphan_reported;
};

HandlerState& handler_state() {
  static HandlerState state;
  return state;
}

void note_stop_signal(int signal) { handler_state().stop_signal = signal; }

void exit_if_orphaned(int /*signal*/) {
  const HandlerState& state = handler_state();
  if (getppid() == state.parent) return;
  if (!state.orphan_reported->exchange(true)) {
    [[maybe_unused]] const auto written =
        write(STDERR_FILENO, state.orphan_message.data(), state.orphan_message.size());
  }
  _exit(kExitFailed);
}

/// Sets a signal's handler, but leaves SIGHUP ignored under nohup.
void handle(int signal, void (*handler)(int)) {
  struct sigaction action {};
  sigaction(signal, nullptr, &action);
  if (signal == SIGHUP && action.sa_handler == SIG_IGN) return;
  action = {};
  action.sa_handler = handler;
  sigaction(signal, &action, nullptr);

  sigset_t mask;
  sigemptyset(&mask);
  sigaddset(&mask, signal);
  pthread_sigmask(SIG_UNBLOCK, &mask, nullptr);
}

void throw_if_interrupted() {
  if (const int signal = handler_state().stop_signal; signal != 0) throw Interrupted(signal);
}

[[noreturn]] void run_worker(const std::function<void()>& body, SharedText& message) noexcept {
  for (const int signal : kStopSignals) handle(signal, SIG_DFL);
  handle(kOrphanSignal, exit_if_orphaned);
  prctl(PR_SET_PDEATHSIG, kOrphanSignal);
  exit_if_orphaned(kOrphanSignal);  // The parent may have died before the prctl().

  // _exit() leaves the parent's destructors and buffered output to the parent.
  try {
    body();
    _exit(0);
  } catch (const Error& error) {
    message.assign(error.what());
    _exit(error.code() == ErrorCode::kPeerFailed ? kExitPeerFailed : kExitFailed);
  } catch (const std::exception& error) {
    message.assign(error.what());
    _exit(kExitFailed);
  }
}

std::string describe_signal(int signal) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the parent has one thread.
  return "signal " + std::to_string(signal) + " (" + strsignal(signal) + ")";
}

std::string describe_failure(const std::string& name, pid_t pid, int status,
                             const std::string& error) {
  if (!error.empty()) return name.empty() ? error : name + ": " + error;
  const std::string fate = WIFSIGNALED(status)
                               ? "was killed by " + describe_signal(WTERMSIG(status))
                               : "exited with status " + std::to_string(WEXITSTATUS(status));
  return (name.empty() ? "a worker" : name) + " (pid " + std::to_string(pid) + ") " + fate +
         ", so all workers were stopped";
}

}  // namespace

Interrupted::Interrupted(int signal)
    : std::runtime_error("interrupted by " + describe_signal(signal) +
                         ", so all workers were stopped"),
      signal_(signal) {}

WorkerGroup::WorkerGroup() {
  throw_if_interrupted();
  for (const int signal : kStopSignals) handle(signal, note_stop_signal);
  handle(SIGCHLD, SIG_DFL);  // If it came to us ignored, waitpid() would see no exits.
}

WorkerGroup::~WorkerGroup() {
  std::erase_if(workers_, [](const Worker& worker) { return worker.exited; });
  for (const Worker& worker : workers_) kill(worker.pid, SIGKILL);
  for (const Worker& worker : workers_) {
    while (waitpid(worker.pid, nullptr, 0) < 0 && errno == EINTR) {
    }
  }
}

pid_t WorkerGroup::spawn(const std::string& name, const std::function<void()>& body) {
  throw_if_interrupted();
  Worker& worker = workers_.emplace_back(Worker{name, Shared<SharedText>()});
  std::fflush(nullptr);
  worker.pid = fork();
  if (worker.pid == 0) run_worker(body, *worker.error);
  if (worker.pid < 0) {
    const std::string reason = std::generic_category().message(errno);
    workers_.pop_back();
    throw std::runtime_error("cannot start a worker (" + reason +
                             "); use fewer, or raise the limit on processes");
  }
  return worker.pid;
}

void WorkerGroup::reap() {
  for (Worker& worker : workers_) {
    int status = 0;
    if (worker.exited || waitpid(worker.pid, &status, WNOHANG) != worker.pid) continue;
    worker.exited = true;
    if (status == 0) continue;

    throw_if_interrupted();  // Ctrl-C kills the workers too, which is no failure of theirs.
    const std::string message =
        describe_failure(worker.name, worker.pid, status, worker.error->str());
    if (!WIFEXITED(status) || WEXITSTATUS(status) != kExitPeerFailed) {
      throw std::runtime_error(message);
    }
    if (!symptom_) symptom_ = {message, std::chrono::steady_clock::now() + kWaitForCause};
  }
}

bool WorkerGroup::all_exited() const { return std::ranges::all_of(workers_, &Worker::exited); }

void WorkerGroup::wait_until(const std::function<bool()>& condition) {
  for (;; std::this_thread::sleep_for(kPollPeriod)) {
    throw_if_interrupted();
    reap();
    if (!symptom_) {
      if (condition()) return;
    } else if (all_exited() || std::chrono::steady_clock::now() > symptom_->deadline) {
      throw std::runtime_error(symptom_->message);
    }
  }
}

void WorkerGroup::join(const std::function<void()>& tick) {
  wait_until([&] {
    tick();
    return all_exited();
  });
}

void WorkerGroup::hold() {
  for (;;) pause();
}

}  // namespace ctxbroker::tools
