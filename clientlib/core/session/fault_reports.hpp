#pragma once

#include <map>
#include <set>

#include "clientlib/core/connection/channel.hpp"

namespace ctxbroker::core {

/// Under `--recover`, gives a fault's error once to each thread that may have lost work, or that
/// waits for any meanwhile. The broker drops all work until the first has it. Thread-safe.
class FaultReports {
 public:
  FaultReports(Channel& channel, bool recovers) : channel_(channel), recovers_(recovers) {}

  void note_submitted(const Channel::Lock& /*held*/, ipc::Slot slot, std::uint64_t position) {
    if (recovers_) unfinished_[{this_thread(), slot}] = position;
  }

  /// The faults that some thread has been given so far. Read it before a wait.
  [[nodiscard]] std::uint64_t reported() const { return reported_.load(); }
  /// Whether a fault has dropped work since reported() gave `before`.
  [[nodiscard]] bool faulted_since(std::uint64_t before) const {
    return channel_.control().faults.load() != before;
  }
  /// Call when work has been seen to finish. Throws the fault if this thread is to get it, unless
  /// it is Channel::Quiet.
  void conclude_wait(std::uint64_t before) {
    if (recovers_) report(before);
  }

 private:
  using Thread = std::uint64_t;  // Unlike the system's ids, these are never reused.

  [[nodiscard]] static Thread this_thread();
  void report(std::uint64_t before);

  Channel& channel_;
  const bool recovers_;
  std::atomic<std::uint64_t> reported_ = 0;
  // Guarded by the channel's lock.
  std::map<std::pair<Thread, ipc::Slot>, std::uint64_t> unfinished_;  // The latest position.
  std::set<Thread> untold_;
};

}  // namespace ctxbroker::core
