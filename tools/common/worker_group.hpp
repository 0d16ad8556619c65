#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "tools/common/shared.hpp"

namespace ctxbroker::tools {

/// The tool got SIGINT, SIGTERM or SIGHUP.
class Interrupted : public std::runtime_error {
 public:
  explicit Interrupted(int signal);
  [[nodiscard]] int signal() const noexcept { return signal_; }

 private:
  int signal_;
};

/// Forked processes that fail together, and never outlive this object or their parent.
///
/// The parent must have one thread, and must not open a Session or load the NVIDIA driver: its
/// workers would inherit them. From the first group on, SIGINT, SIGTERM and SIGHUP do not end the
/// parent, but make the next spawn or wait throw Interrupted.
class WorkerGroup {
 public:
  WorkerGroup();
  WorkerGroup(const WorkerGroup&) = delete;
  WorkerGroup& operator=(const WorkerGroup&) = delete;
  /// Kills the workers that still run, and waits until they are gone.
  ~WorkerGroup();

  /// Runs `body` in a new process. `name`, such as "rank 3", starts the message if the body throws,
  /// unless it is empty.
  pid_t spawn(const std::string& name, const std::function<void()>& body);

  /// Polls `condition` until it holds. Throws std::runtime_error as soon as a worker has failed,
  /// naming the one that failed first and not those that it brought down.
  void wait_until(const std::function<bool()>& condition);
  /// As wait_until(), until every worker has returned. Calls `tick` meanwhile, and once at the end.
  void join(const std::function<void()>& tick = [] {});

  /// For a worker's body: sleeps, keeping all that it holds, until the group is destroyed.
  [[noreturn]] static void hold();

 private:
  struct Worker {
    std::string name;
    Shared<SharedText> error;
    pid_t pid = 0;
    bool exited = false;
  };
  /// A worker's complaint that another has gone. It is reported only if no cause turns up in time.
  struct Symptom {
    std::string message;
    std::chrono::steady_clock::time_point deadline;
  };

  void reap();
  [[nodiscard]] bool all_exited() const;

  std::vector<Worker> workers_;
  std::optional<Symptom> symptom_;
};

}  // namespace ctxbroker::tools
