#include "tools/bench/private_broker.hpp"

#include <unistd.h>

#include <chrono>
#include <csignal>
#include <string>
#include <thread>

#include "tools/common/procfs.hpp"

namespace ctxbroker::bench {

using namespace std::chrono_literals;

PrivateBroker::PrivateBroker(SessionOptions options) {
  options.broker = "private-" + std::to_string(getpid());
  broker_ = tools::probe_broker(options);
}

PrivateBroker::~PrivateBroker() {
  const pid_t pid = broker_.device.broker_pid;
  if (pid <= 0 || kill(pid, SIGTERM) != 0) return;
  // A benchmark that runs next must not see this broker's memory being freed.
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  while (tools::running(pid) && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(5ms);
  }
}

}  // namespace ctxbroker::bench
