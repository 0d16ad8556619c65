// The broker as a process: its GPU, its lock and its way into the background.
#pragma once

#include <exception>
#include <string>

namespace ctxbroker::broker {

struct DaemonOptions {
  std::string gpu = "0";
  std::string name = "default";
  std::string backend = "cuda";
  double idle_seconds = 0;
  bool detach = false;
};

/// Returns when the broker has stopped. Throws if it cannot start.
void run_daemon(const DaemonOptions& options);

[[nodiscard]] int exit_status_for(const std::exception& error);

}  // namespace ctxbroker::broker
