#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "broker/collectives/remote/scratch.hpp"
#include "broker/context/drain_coordinator.hpp"

namespace ctxbroker::broker::remote {

/// The one thread that uses fabrics. The thread runs tasks in the order given, each to its end.
class RemoteExecutor {
 public:
  /// Must not throw.
  using Task = std::function<void()>;

  RemoteExecutor(Driver& driver, DrainCoordinator& coordinator)
      : driver_(driver),
        source_(coordinator, nullptr, [] { return "a collective between brokers"; }) {
    source_.serves_all = true;
  }
  /// Runs the tasks that are still queued.
  ~RemoteExecutor();

  /// Only one thread may call this.
  void push(Task task);

  /// Only tasks may call this. The first call makes the scratch, and may throw.
  [[nodiscard]] Scratch& scratch();

 private:
  void run();
  /// Waits until work of this cost may start, and then counts as running.
  void await_admission(Duration cost);

  Driver& driver_;
  WorkSource source_;
  std::unique_ptr<Scratch> scratch_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace ctxbroker::broker::remote
