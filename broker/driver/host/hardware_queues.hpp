// The host driver's stand-in for a GPU's hardware queues.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace ctxbroker::broker::host {

/// Throws a device fault once a task has crashed. There is no way back, as on a GPU.
void check_for_fault();

/// Runs tasks in order on its own thread. Thread-safe.
class Queue {
 public:
  Queue() = default;
  ~Queue();

  /// Blocks while the queue is full. Returns the task's number.
  std::uint64_t push(std::function<void()> task);

  [[nodiscard]] bool reached(std::uint64_t task) const { return finished_ >= task; }
  [[nodiscard]] std::uint64_t last() const { return pushed_; }
  /// Returns early after a fault.
  void wait_for(std::uint64_t task);

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable has_task_;
  std::condition_variable progressed_;
  std::deque<std::function<void()>> tasks_;
  std::atomic<std::uint64_t> pushed_ = 0;
  std::atomic<std::uint64_t> finished_ = 0;
  std::uint64_t awaited_ = ~0ULL;  // The first task that a thread waits for.
  bool stopping_ = false;
  std::thread thread_;
};

/// A few queues, which all streams share.
class Queues {
 public:
  /// Installs the handlers that turn a task's crash into a fault.
  Queues();
  ~Queues() { stall(); }

  [[nodiscard]] Queue& next() { return queues_[next_++ % queues_.size()]; }
  /// Waits for all that has been pushed, and keeps any thread from pushing meanwhile, as NVIDIA's
  /// driver does when it loads code.
  void stall();

 private:
  std::array<Queue, 8> queues_;
  std::atomic<std::size_t> next_ = 0;
};

}  // namespace ctxbroker::broker::host
