#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "broker/driver.hpp"

namespace ctxbroker::broker {

/// Ends, on a thread of its own, the leases whose end waits for all running work and stalls other
/// clients meanwhile. It does so when the GPU is idle, or else in one batch every few seconds.
class Janitor {
 public:
  explicit Janitor(Driver& driver) : driver_(driver), thread_([this] { run(); }) {}
  /// Ends what is left.
  ~Janitor();

  /// A lease on the same thing, which comes here at its end. It must not outlive the janitor.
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
