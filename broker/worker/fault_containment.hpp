#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "broker/session/session.hpp"

namespace ctxbroker::broker {

/// Drains the GPU before anything that may cost the context, so that no bystander has work in
/// flight then. It does so on a thread of its own. Thread-safe.
class FaultContainment {
 public:
  /// Asked while all work is held, or once the wait for `obstacle` has been given up. Returns
  /// whether it has asked for a new worker. All work then stays held.
  using Decide = std::function<bool(const std::string& obstacle)>;
  /// Asks for a new worker.
  using Replace = std::function<void(Code code, const std::string& cause)>;

  /// How long a fault waits for bystanders' work.
  static constexpr std::chrono::seconds kPatience{30};
  /// How long everyone waits for the work that was queued behind a failed assert.
  static constexpr std::chrono::milliseconds kLongestRelease{500};

  FaultContainment(WorkerState& worker, Replace replace);

  /// Lets the failing thread go once the others have drained, or else has the worker replaced.
  void contain(FailedAssert failed);
  /// Drains all but the sources that are excused, for at most `patience`. `decide` is not asked if
  /// `cancel` ends the wait.
  void drain_for_replacement(Duration patience, Decide decide, std::stop_source cancel);

  /// The asserts that the context has survived.
  [[nodiscard]] std::uint64_t contained() const { return contained_; }

 private:
  using Task = std::function<void(const std::stop_token&)>;

  void add(Task task);
  void run(const std::stop_token& stop);
  void drain(const std::stop_token& stop, Duration patience, const Decide& decide);
  /// Returns whether it has asked for a new worker.
  bool release_failed_threads(const std::string& obstacle);

  WorkerState& worker_;
  const Replace replace_;
  std::atomic<std::uint64_t> contained_ = 0;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Task> tasks_;
  std::vector<FailedAssert> failed_;
  std::vector<Lease> abandoned_;  // What must last until the process ends.
  std::stop_token thread_stop_;
  std::jthread thread_;
};

}  // namespace ctxbroker::broker
