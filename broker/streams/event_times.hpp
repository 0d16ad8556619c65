#pragma once

#include "broker/streams/mark.hpp"

namespace ctxbroker::broker {

/// Writes the times of one session's timed events to their journal entries, as a driver's event
/// ends with its worker. The outcome of such an entry starts with a double: milliseconds on the
/// steady clock, or 0.
class EventTimes {
 public:
  /// The mark's event must have finished.
  void note(Mark& mark) {
    const DriverEventRef event = mark.read().event;
    if (!event || !mark.entry()) return;
    // From one event to the next, since the driver's float is exact only over a short time.
    const std::chrono::duration<double, std::milli> now = ipc::Clock::now().time_since_epoch();
    last_time_ = last_ ? last_time_ + event->milliseconds_since(*last_) : now.count();
    last_ = event;
    mark.entry()->amend_outcome(ipc::bytes_of(last_time_));
  }

  /// What note() has written in this worker or an earlier one, or 0.
  [[nodiscard]] static double of(const Mark& mark) {
    return mark.entry() ? mark.entry()->outcome_as<double>() : 0;
  }

 private:
  DriverEventRef last_;
  double last_time_ = 0;
};

}  // namespace ctxbroker::broker
