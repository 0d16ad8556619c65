#include "broker/worker/worker.hpp"

#include <fcntl.h>
#include <sys/prctl.h>

#include <csignal>
#include <cstdlib>

#include "broker/base/host_memory.hpp"
#include "broker/collectives/remote/fabric/host_fabric.hpp"
#include "broker/collectives/remote/fabric/nccl_fabric.hpp"
#include "broker/driver/cuda/driver.hpp"
#include "broker/driver/host/driver.hpp"
#include "broker/worker/server.hpp"
#include "ipc/folder.hpp"
#include "util/setting.hpp"

namespace ctxbroker::broker {
namespace {

remote::NetworkOptions network_options(bool host) {
  remote::NetworkOptions options{host ? remote::open_host_fabric : remote::open_nccl_fabric};
  const std::string setting(util::setting("CTXBROKER_LINK_TIMEOUT"));
  if (setting.empty()) return options;
  char* end = nullptr;
  const long seconds = std::strtol(setting.c_str(), &end, 10);
  if (*end != '\0' || seconds < 2 || seconds > 1'000'000) {
    throw Failure(Code::kInvalidValue, "CTXBROKER_LINK_TIMEOUT is '", ipc::printable(setting),
                  "'; give whole seconds, from 2 to 1000000");
  }
  options.patience = std::chrono::seconds(seconds);
  return options;
}

Inheritance await_inheritance(const ipc::Socket& supervisor) {
  for (Inheritance inheritance;;) {
    SupervisorMessage message = receive_now(supervisor);
    if (message.kind == SupervisorMessage::Kind::kInherit) {
      inheritance.sockets.emplace(message.number, ipc::Socket(std::move(message.fd)));
      continue;
    }
    inheritance.descriptor_link = std::move(message.fd);
    inheritance.cause = Failure(static_cast<Code>(message.value), message.text);
    return inheritance;
  }
}

}  // namespace

int run_worker(const Options& options) {
  limit_free_host_memory();
  prctl(PR_SET_NAME, "ctxbrokerd");  // It was run as /proc/self/exe.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::signal(SIGINT, SIG_IGN);  // Ctrl-C reaches the supervisor too.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const ipc::Socket supervisor{ipc::Fd(kSupervisorLinkFd)};
  try {
    fcntl(kSupervisorLinkFd, F_SETFD, FD_CLOEXEC);
    const bool host = ipc::parse_backend(options.backend) == ipc::Backend::kHost;
    const remote::NetworkOptions network = network_options(host);
    remote::prepare_environment_for_nccl(options.name);
    const std::unique_ptr<Driver> driver =
        host ? host::open_driver() : cuda::open_driver(options.gpu);
    Loop loop;
    Server server(loop, loop, ipc::Socket(ipc::Fd(fcntl(kSupervisorLinkFd, F_DUPFD_CLOEXEC, 0))),
                  *driver, options, network, await_inheritance(supervisor));
    // From now on it must live to tell its clients, even if it has been stopped.
    prctl(PR_SET_PDEATHSIG, SIGCONT);
    server.run();
    alarm(5);  // Ends the process if NCCL's clean-up waits for a broker that is gone.
    return 0;
  } catch (const std::exception&) {
    const Failure failure = Failure::current();
    send_now(supervisor, {.kind = SupervisorMessage::Kind::kFailed,
                          .value = static_cast<std::uint64_t>(failure.code()),
                          .text = failure.what()});
    return 1;
  }
}

}  // namespace ctxbroker::broker
