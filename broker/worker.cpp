#include "broker/worker.hpp"

#include <fcntl.h>
#include <sys/prctl.h>

#include <csignal>
#include <cstdlib>

#include "broker/cuda/driver.hpp"
#include "broker/host/driver.hpp"
#include "broker/links/host_fabric.hpp"
#include "broker/links/nccl_fabric.hpp"
#include "broker/server.hpp"
#include "ipc/folder.hpp"

namespace ctxbroker::broker {
namespace {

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

int run_worker(const Options& options) {
  prctl(PR_SET_NAME, "ctxbrokerd");  // It was run as /proc/self/exe.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::signal(SIGINT, SIG_IGN);  // Ctrl-C reaches the supervisor too.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const ipc::Socket supervisor{ipc::Fd(kIntercomFd)};
  try {
    fcntl(kIntercomFd, F_SETFD, FD_CLOEXEC);
    const bool host = ipc::parse_backend(options.backend) == ipc::Backend::kHost;
    const links::NetworkOptions network = network_options(host);
    links::prepare_environment_for_nccl(options.name);
    const std::unique_ptr<Driver> driver =
        host ? host::open_driver() : cuda::open_driver(options.gpu);
    Server server(ipc::Socket(ipc::Fd(fcntl(kIntercomFd, F_DUPFD_CLOEXEC, 0))), *driver, options,
                  network);
    // From now on it must live to tell its clients, even if it has been stopped.
    prctl(PR_SET_PDEATHSIG, SIGCONT);
    server.run();
    alarm(5);  // Ends the process if NCCL's clean-up waits for a broker that is gone.
    return 0;
  } catch (const std::exception&) {
    const Failure failure = Failure::current();
    send_now(supervisor, {.kind = Memo::Kind::kFailed,
                          .value = static_cast<std::uint64_t>(failure.code()),
                          .text = failure.what()});
    return 1;
  }
}

}  // namespace ctxbroker::broker
