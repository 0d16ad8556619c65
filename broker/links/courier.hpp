#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "broker/driver.hpp"

namespace ctxbroker::broker::links {

/// The stream and the scratch memory of all work between brokers.
class Workbench {
 public:
  static constexpr std::uint64_t kScratchBytes = 32 << 20;

  explicit Workbench(Driver& driver);

  [[nodiscard]] DriverStream& stream() const { return *stream_; }
  [[nodiscard]] Address scratch() const { return scratch_; }

 private:
  Address scratch_ = 0;
  Lease range_;
  std::unique_ptr<PhysicalMemory> memory_;
  Lease mapping_;
  std::unique_ptr<DriverStream> stream_;
};

/// The one thread that uses fabrics. It runs jobs in the order given, each to its end.
class Courier {
 public:
  /// Must not throw.
  using Job = std::function<void()>;

  explicit Courier(Driver& driver) : driver_(driver) {}
  /// Runs what is left.
  ~Courier();

  /// For one thread.
  void push(Job job);

  /// For jobs. Made at first use, which may throw.
  [[nodiscard]] Workbench& workbench();

 private:
  void run();

  Driver& driver_;
  std::unique_ptr<Workbench> workbench_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace ctxbroker::broker::links
