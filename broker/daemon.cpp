#include "broker/daemon.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <array>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <thread>

#include "broker/cuda/driver.hpp"
#include "broker/host/driver.hpp"
#include "broker/links/host_fabric.hpp"
#include "broker/links/nccl_fabric.hpp"
#include "broker/log.hpp"
#include "broker/server.hpp"

namespace ctxbroker::broker {
namespace {

using namespace std::chrono_literals;

/// A broker that a client starts would otherwise hold its pipes and locks for as long as it runs.
void close_inherited_files() {
  std::vector<int> inherited;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    inherited.push_back(std::stoi(entry.path().filename()));
  }
  for (const int fd : inherited) {
    if (fd > STDERR_FILENO) close(fd);
  }
}

/// A broker serves every client, so it must not keep the pinning of the one that started it.
void use_all_cpus() {
  cpu_set_t all{};
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) CPU_SET(cpu, &all);
  sched_setaffinity(0, sizeof all, &all);  // The kernel leaves out those that it does not allow.
}

/// Returns in a child. The parent exits when the child writes to the result, or with its status.
ipc::Fd fork_into_background() {
  close_inherited_files();
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw Failure::system("create a pipe");
  const ipc::Fd reader(ends[0]);
  ipc::Fd writer(ends[1]);
  const pid_t child = fork();
  if (child < 0) throw Failure::system("fork");
  if (child == 0) {
    setsid();
    use_all_cpus();
    return writer;
  }
  writer = {};
  if (char ready = 0; read(reader.get(), &ready, 1) == 1) _exit(0);
  int status = 0;
  waitpid(child, &status, 0);
  _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
}

void report_ready(const ipc::Fd& parent, const ipc::Fd& log_file) {
  constexpr off_t kMaxOldLogBytes = 1 << 20;
  struct stat status {};
  const bool long_log = fstat(log_file.get(), &status) == 0 && status.st_size > kMaxOldLogBytes;
  if ((long_log && ftruncate(log_file.get(), 0) != 0) || chdir("/") != 0 ||
      dup2(log_file.get(), STDOUT_FILENO) < 0 || dup2(log_file.get(), STDERR_FILENO) < 0) {
    throw Failure::system("go to the background");
  }
  std::ignore = write(parent.get(), "", 1);
}

void allow_many_files() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

/// Waits while another broker is starting or leaving, but not while one serves.
ipc::FileLock take_lock(const ipc::Folder& folder, const ipc::BrokerId& id) {
  for (const auto deadline = ipc::Clock::now() + 60s;; std::this_thread::sleep_for(10ms)) {
    if (auto lock = ipc::FileLock::try_take(folder, id.file(".lock"))) {
      lock->sign();
      return std::move(*lock);
    }
    if (const auto rival = ipc::Socket::connect(folder.short_path(id.file(".sock")))) {
      throw Failure(Code::kSystem, "broker '", id.name(), "' already runs on this GPU as pid ",
                    rival->peer().pid, "; stop it, or choose another --name");
    }
    if (ipc::Clock::now() > deadline) {
      throw Failure(Code::kSystem, "a broker that does not answer holds ",
                    ipc::printable(folder.path()), '/', id.file(".lock"),
                    "; kill the process named in that file");
    }
  }
}

links::NetworkOptions network_options(bool host) {
  links::NetworkOptions options{host ? links::open_host_fabric : links::open_nccl_fabric};
  const char* const setting = std::getenv("CTXBROKER_LINK_TIMEOUT");
  if (setting == nullptr || *setting == '\0') return options;
  char* end = nullptr;
  const long seconds = std::strtol(setting, &end, 10);
  if (*end != '\0' || seconds < 2 || seconds > 1'000'000) {
    throw Failure(Code::kInvalidValue, "CTXBROKER_LINK_TIMEOUT is '", ipc::printable(setting),
                  "'; give whole seconds, from 2 to 1000000");
  }
  options.patience = std::chrono::seconds(seconds);
  return options;
}

}  // namespace

void run_daemon(const DaemonOptions& options) {
  const ipc::Backend backend = ipc::parse_backend(options.backend);
  const bool host = backend == ipc::Backend::kHost;
  if (std::isnan(options.idle_seconds))
    throw Failure(Code::kInvalidValue, "--idle-exit needs a number");
  const links::NetworkOptions network = network_options(host);
  links::prepare_environment_for_nccl(options.name);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
  allow_many_files();
  const ipc::Fd parent = options.detach ? fork_into_background() : ipc::Fd();

  const ipc::BrokerId id(backend, host ? options.gpu : cuda::find_gpu(options.gpu), options.name);
  const ipc::Folder folder;
  const ipc::FileLock lock = take_lock(folder, id);
  const std::unique_ptr<Driver> driver = host ? host::open_driver() : cuda::open_driver(id.gpu());
  const std::chrono::duration<double> idle(options.idle_seconds);
  Server server(folder, id, *driver, std::chrono::ceil<std::chrono::milliseconds>(idle), network);
  if (parent) report_ready(parent, folder.open(id.file(".log")));
  log(Severity::kInfo, "ready: pid ", getpid(), " serves ", driver->device().name.get(), " at ",
      ipc::printable(folder.path()), '/', id.file(".sock"));
  server.run();
  alarm(10);  // Ends the process if NCCL's clean-up waits for a broker that is gone.
}

int exit_status_for(const std::exception& error) {
  const auto* failure = dynamic_cast<const Failure*>(&error);
  return failure != nullptr && failure->code() == Code::kNoDevice ? ipc::kExitNoDevice : 1;
}

}  // namespace ctxbroker::broker
