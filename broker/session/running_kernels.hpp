#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <unordered_set>

namespace ctxbroker::broker {

/// What a session has launched since it was last seen idle, so that a fault or a runaway can be
/// blamed on a kernel. The session's thread writes; any thread may call the const methods.
class RunningKernels {
 public:
  /// A copy of a kernel's name that lives as long as this object.
  [[nodiscard]] const std::string* keep_name(const std::string& kernel);

  /// `kernel` comes from keep_name(), and is null for a graph.
  void note_launch(const std::string* kernel) {
    const std::uint64_t launches = launches_.load(std::memory_order_relaxed);
    if (launches != launches_when_idle_ && kernel != latest_.load(std::memory_order_relaxed)) {
      several_.store(true, std::memory_order_relaxed);
    }
    latest_.store(kernel, std::memory_order_release);
    launches_.store(launches + 1, std::memory_order_relaxed);
  }
  /// All the launches so far have finished.
  void note_idle();

  /// Of kernels and graphs, since the session began.
  [[nodiscard]] std::uint64_t launches() const { return launches_; }
  /// Such as "kernel saxpy of <process>", as far as the running work is known.
  [[nodiscard]] std::string describe(const std::string& process) const;

 private:
  std::atomic<std::uint64_t> launches_ = 0;
  std::atomic<std::uint64_t> launches_when_idle_ = 0;
  std::atomic<const std::string*> latest_ = nullptr;
  std::atomic<bool> several_ = false;
  std::unordered_set<std::string> names_;
};

}  // namespace ctxbroker::broker
