#include "tests/support/process.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <thread>
#include <utility>

namespace ctxbroker::test {
namespace {

std::string contents(int fd) {
  std::string text(static_cast<std::size_t>(lseek(fd, 0, SEEK_END)), '\0');
  text.resize(static_cast<std::size_t>(std::max(0L, pread(fd, text.data(), text.size(), 0))));
  return text;
}

int capture_file() {
  const int fd = memfd_create("output", MFD_CLOEXEC);
  fcntl(fd, F_SETFL, O_APPEND);
  return fd;
}

}  // namespace

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

std::filesystem::path built(const std::string& relative) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / relative;
}

bool alive(pid_t pid) {
  std::ifstream file("/proc/" + std::to_string(pid) + "/stat");
  std::string line;
  return std::getline(file, line) && line.at(line.rfind(')') + 2) != 'Z';
}

bool Process::start() {
  out_ = capture_file();
  err_ = capture_file();
  std::fflush(nullptr);
  pid_ = ::fork();
  if (pid_ < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (pid_ > 0) return false;
  dup2(out_, STDOUT_FILENO);
  dup2(err_, STDERR_FILENO);
  return true;
}

Process::Process(const std::vector<std::string>& command,
                 const std::vector<std::string>& environment) {
  if (!start()) return;
  for (const std::string& entry : environment) putenv(const_cast<char*>(entry.c_str()));
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (const std::string& word : command) argv.push_back(const_cast<char*>(word.c_str()));
  argv.push_back(nullptr);
  execvp(argv[0], argv.data());
  std::perror(argv[0]);
  _exit(127);
}

Process Process::fork(const std::function<void()>& body) {
  Process child;
  if (!child.start()) return child;
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << "uncaught exception: " << error.what();
  }
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

Process::Process(Process&& from) noexcept
    : pid_(std::exchange(from.pid_, -1)),
      out_(std::exchange(from.out_, -1)),
      err_(std::exchange(from.err_, -1)),
      status_(from.status_) {}

Process::~Process() {
  if (pid_ <= 0) return;
  signal(SIGKILL);
  if (!status_) waitpid(pid_, nullptr, 0);
  close(out_);
  close(err_);
}

void Process::signal(int number) const {
  if (!status_) kill(pid_, number);
}

std::string Process::out() const { return contents(out_); }
std::string Process::err() const { return contents(err_); }

Outcome Process::wait() {
  if (!status_) {
    int status = 0;
    if (!eventually([&] { return waitpid(pid_, &status, WNOHANG) == pid_; })) {
      ADD_FAILURE() << "process " << pid_ << " hangs\n" << out() << err();
      signal(SIGKILL);
      waitpid(pid_, &status, 0);
    }
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return {*status_, out(), err()};
}

Outcome run(const std::vector<std::string>& command, const std::vector<std::string>& environment) {
  return Process(command, environment).wait();
}

void in_processes(int count, const std::function<void(int)>& body) {
  std::vector<Process> children;
  children.reserve(static_cast<std::size_t>(count));
  for (int i = 0; i < count; ++i) children.push_back(Process::fork([&] { body(i); }));
  for (std::size_t i = 0; i < children.size(); ++i) {
    const Outcome outcome = children[i].wait();
    ASSERT_EQ(outcome.status, 0) << "process " << i << ":\n" << outcome.out << outcome.err;
  }
}

}  // namespace ctxbroker::test
