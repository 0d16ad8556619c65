#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "broker/collectives/remote/scratch.hpp"

namespace ctxbroker::broker::remote {

/// The one thread that uses fabrics. The thread runs tasks in the order given, each to its end.
class RemoteExecutor {
 public:
  /// Must not throw.
  using Task = std::function<void()>;

  explicit RemoteExecutor(Driver& driver) : driver_(driver) {}
  /// Runs the tasks that are still queued.
  ~RemoteExecutor();

  /// Only one thread may call this.
  void push(Task task);

  /// Only tasks may call this. The first call makes the scratch, and may throw.
  [[nodiscard]] Scratch& scratch();

 private:
  void run();

  Driver& driver_;
  std::unique_ptr<Scratch> scratch_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace ctxbroker::broker::remote
