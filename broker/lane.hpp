#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "broker/driver.hpp"

namespace ctxbroker::broker {

using StreamFactory = std::function<std::unique_ptr<DriverStream>(int priority)>;

/// The issued part of a client's stream: its real stream, which is made at first use, and the
/// events that tell how far that has come. Used by one thread.
class Lane {
 public:
  explicit Lane(const StreamFactory& factory) : factory_(factory) {}

  /// For the next real stream.
  void set_priority(int priority) { priority_ = priority; }
  /// Gives up the real stream. Its work still runs, and poll() still follows it.
  void close();

  /// The real stream, to issue work on.
  [[nodiscard]] DriverStream& stream();
  /// Says that the commands up to `position` have been issued.
  void advance(std::uint64_t position) { issued_ = position; }

  /// An event after all that has been issued, or null if that is known to have finished.
  EventRef checkpoint(bool timing = false);

  /// Makes later work wait for `event`, which itself must come after all that has been issued.
  /// That costs no driver call until there is such work.
  void follow(EventRef event);

  /// Keeps `lease` until all that has been issued has finished.
  void hold(Lease lease);

  [[nodiscard]] bool holds_work() const { return stream_ && stream_->holds_work(); }
  void release(ipc::Clock::time_point held_before) {
    if (stream_) stream_->release(held_before);
  }

  /// Looks how far the checkpoints have come, and ends the leases that they hold.
  void poll();
  /// As poll(), but also finds out about work after the last checkpoint.
  void poll_exactly();

  [[nodiscard]] std::uint64_t issued() const { return issued_; }
  [[nodiscard]] std::uint64_t completed() const { return completed_; }
  [[nodiscard]] bool has_checkpoints() const { return !checkpoints_.empty(); }
  [[nodiscard]] bool holds_leases() const { return leases_ > 0; }
  /// False only if all that has been issued is known to have finished.
  [[nodiscard]] bool may_be_running() const { return unmarked_ || has_checkpoints(); }

 private:
  struct Checkpoint {
    std::uint64_t position;
    EventRef event;
    std::vector<Lease> leases;
  };

  void complete(std::size_t checkpoints);

  const StreamFactory& factory_;
  int priority_ = 0;
  std::unique_ptr<DriverStream> stream_;
  EventRef followed_;      // The real stream has yet to wait for this.
  bool unmarked_ = false;  // The real stream was used after the last checkpoint.
  std::deque<Checkpoint> checkpoints_;
  std::size_t leases_ = 0;
  std::uint64_t issued_ = 0;
  std::uint64_t completed_ = 0;
};

}  // namespace ctxbroker::broker
