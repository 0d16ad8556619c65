#include "tools/cli/child.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <exception>

#include "tools/common/shared.hpp"

namespace ctxbroker::cli {
namespace {

[[noreturn]] void run_child(pid_t parent, const std::function<void()>& body,
                            tools::SharedText& message) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);  // It died before the prctl().
  try {
    body();
    _exit(0);
  } catch (const std::exception& error) {
    message.assign(error.what());
    _exit(1);
  }
}

std::optional<std::string> fork_and_wait(const std::function<void()>& body,
                                         tools::SharedText& message) {
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) return std::string("cannot fork: ") + std::strerror(errno);
  if (child == 0) run_child(parent, body, message);
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  if (status == 0) return std::nullopt;
  if (!message.str().empty()) return message.str();
  return "a helper process died: " + (WIFSIGNALED(status)
                                          ? strsignal(WTERMSIG(status))
                                          : "status " + std::to_string(WEXITSTATUS(status)));
}

}  // namespace

std::optional<std::string> try_in_child(const std::function<void()>& body) {
  const tools::Shared<tools::SharedText> message;
  // While SIGCHLD is ignored, waitpid() gets no status. Setting it back also drops a pending one.
  const auto inherited = std::signal(SIGCHLD, SIG_DFL);
  std::optional<std::string> failure = fork_and_wait(body, *message);
  std::signal(SIGCHLD, inherited);
  return failure;
}

}  // namespace ctxbroker::cli
