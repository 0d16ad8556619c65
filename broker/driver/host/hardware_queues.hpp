// The host driver's stand-in for a GPU's hardware queues.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace ctxbroker::broker::host {

/// Throws a device fault once a task has crashed. There is no way back, as on a GPU.
void check_for_fault();

/// The tasks of one stream within a queue.
class Lane {
 public:
  /// `task` is the number of one of its own tasks, or 0.
  [[nodiscard]] bool reached(std::uint64_t task) const { return finished_ >= task; }

 private:
  friend class Queue;

  std::atomic<std::uint64_t> finished_ = 0;
  // The queue's mutex guards the rest.
  std::uint64_t last_ = 0;
  bool aside_ = false;      // Its running task has stepped aside.
  bool overtaken_ = false;  // Since then, until it has no task left.
};

/// Runs tasks in order, one at a time, unless one steps aside. Thread-safe.
class Queue {
 public:
  Queue() = default;
  ~Queue();

  /// Blocks while the queue is full. Returns the task's number.
  std::uint64_t push(std::function<void()> task) { return push(std::move(task), own_lane_); }
  std::uint64_t push(std::function<void()> task, std::shared_ptr<Lane> lane);

  /// Whether all tasks up to this one have finished.
  [[nodiscard]] bool reached(std::uint64_t task) const { return finished_ >= task; }
  [[nodiscard]] std::uint64_t last() const { return pushed_; }
  /// Returns early after a fault.
  void wait_for(std::uint64_t task);
  /// Likewise for a task of one of this queue's lanes. The caller is a task of any queue, and steps
  /// aside if that lane has.
  void wait_in_task(const Lane& lane, std::uint64_t task);

  /// Lets the other lanes of the calling task's queue overtake that task, as the streams of a GPU
  /// go on beside a kernel that stays.
  static void step_aside();

 private:
  struct Entry {
    std::function<void()> task;
    std::shared_ptr<Lane> lane;
    std::uint64_t number;
  };

  void run();
  void finish_locked(const Entry& entry);
  /// Returns when `task` may have finished, or after a moment.
  void await_progress(std::unique_lock<std::mutex>& lock, std::uint64_t task);

  std::mutex mutex_;
  std::condition_variable has_task_;
  std::condition_variable progressed_;
  std::shared_ptr<Lane> own_lane_ = std::make_shared<Lane>();
  std::deque<Entry> tasks_;
  std::vector<std::uint64_t> running_;  // All but one at most have stepped aside.
  bool busy_ = false;                   // There is that one.
  std::atomic<std::uint64_t> pushed_ = 0;
  std::atomic<std::uint64_t> finished_ = 0;
  std::uint64_t awaited_ = ~0ULL;  // The first task that a thread waits for.
  bool stopping_ = false;
  std::vector<std::thread> threads_;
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
