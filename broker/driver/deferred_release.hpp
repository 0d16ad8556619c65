#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "broker/driver/driver.hpp"

namespace ctxbroker::broker {

/// Unpinning memory and unloading code wait for all running work, and block other clients
/// meanwhile. This class ends such leases on a thread of its own: when the GPU is idle, or else in
/// one batch every few seconds. Thread-safe.
class DeferredRelease {
 public:
  explicit DeferredRelease(Driver& driver) : driver_(driver), thread_([this] { run(); }) {}
  /// Ends the leases that are still waiting.
  ~DeferredRelease();

  /// Wraps `lease`. When the wrapper ends, `lease` passes to this object's thread. The wrapper must
  /// not outlive this object.
  [[nodiscard]] Lease adopt(Lease lease);

 private:
  void run();

  Driver& driver_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Lease> ended_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace ctxbroker::broker
