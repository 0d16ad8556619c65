#include "broker/supervisor/worker_process.hpp"

#include <fcntl.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>

#include "broker/base/log.hpp"
#include "util/spawn.hpp"

namespace ctxbroker::broker {
namespace {

using namespace std::chrono_literals;
using ipc::Failure;

constexpr std::size_t kMaxLineBytes = 4096;

pid_t spawn_worker(std::vector<std::string> words, int link, int output) try {
  words.insert(words.begin(), {"ctxbrokerd", "--worker"});
  // This very release, even if an upgrade has replaced its file.
  return util::spawn(
      {.program = "/proc/self/exe",
       .arguments = std::move(words),
       .descriptors = {
           {output, STDOUT_FILENO}, {output, STDERR_FILENO}, {link, kSupervisorLinkFd}}});
} catch (const std::system_error& error) {
  throw Failure::system("start the broker's worker", error.code().value());
}

}  // namespace

WorkerProcess::WorkerProcess(Loop& loop, const std::vector<std::string>& arguments,
                             Callbacks callbacks)
    : callbacks_(std::move(callbacks)), reaping_(loop.on_signal(SIGCHLD, [this] { reap(); })) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw Failure::system("create a pipe");
  output_ = ipc::Fd(ends[0]);
  const ipc::Fd writer(ends[1]);
  reading_ = loop.on_readable(output_.get(), [this] { read_output(); });

  auto [ours, theirs] = ipc::Socket::pair();
  // Giving back a GPU can take a second, and the exit status comes only after that.
  const auto on_hang_up = [this, &loop] {
    dying_ = loop.after(50ms, [this] { note_death("has died"); });
  };
  link_ =
      std::make_unique<SupervisorLink>(loop, std::move(ours), callbacks_.on_message, on_hang_up);
  pid_ = spawn_worker(arguments, theirs.fd(), writer.get());
}

void WorkerProcess::kill() const {
  if (pid_ != 0) ::kill(pid_, SIGKILL);
}

const std::string& WorkerProcess::assertion() {
  read_output();
  return assertion_;
}

void WorkerProcess::read_output() {
  // All that a pipe holds, and no more, so that a flood of output holds up no other news.
  std::string bytes(64 << 10, '\0');
  const ssize_t size = reading_ ? read(output_.get(), bytes.data(), bytes.size()) : -1;
  if (size < 0) return;
  if (size == 0) reading_.reset();
  bytes.resize(static_cast<std::size_t>(size));
  if (size == 0 && !unfinished_line_.empty()) bytes.push_back('\n');

  std::string lines;
  for (const char byte : bytes) {
    if (byte != '\n') unfinished_line_ += byte;
    if (byte != '\n' && unfinished_line_.size() < kMaxLineBytes) continue;
    // Kernels print here too.
    const std::string line = ipc::printable(std::exchange(unfinished_line_, {}), 4 * kMaxLineBytes);
    if (assertion_.empty() && line.find("Assertion `") != std::string::npos) assertion_ = line;
    lines += line + '\n';
  }
  copy_to_log(lines);
}

void WorkerProcess::reap() {
  int status = 0;
  if (pid_ == 0 || waitpid(pid_, &status, WNOHANG) != pid_) return;
  pid_ = 0;
  read_output();
  link_->receive();
  note_death(WIFEXITED(status) ? ipc::text("exited with status ", WEXITSTATUS(status))
                               : ipc::text("died of signal ", WTERMSIG(status), " (",
                                           strsignal(WTERMSIG(status)), ')'));
  callbacks_.on_gone();
}

void WorkerProcess::note_death(const std::string& how) {
  if (!std::exchange(dead_, true)) callbacks_.on_death(how);
}

}  // namespace ctxbroker::broker
