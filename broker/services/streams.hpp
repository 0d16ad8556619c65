#pragma once

#include "broker/services/context.hpp"

namespace ctxbroker::broker {

/// Streams and events.
class StreamService {
 public:
  explicit StreamService(const SessionContext& context) : scheduler_(context.scheduler) {}

  void serve(const ipc::StreamOpen& command) { scheduler_.open(command.slot, command.priority); }
  void serve(const ipc::StreamClose& command) { scheduler_.close(command.stream); }
  void serve(const ipc::Watch& command) { scheduler_.watch(command.slot, command.position); }
  ipc::Done serve(const ipc::Poll& command);
  void serve(const ipc::EventRecord& command);
  void serve(const ipc::EventWait& command);
  float serve(const ipc::EventElapsed& command);
  void serve(const ipc::EventDestroy& command);

  /// The mark of the event's latest record.
  [[nodiscard]] const MarkRef& mark_of(ipc::Id event) { return events_.at(event); }
  void set_mark(ipc::Id event, MarkRef mark);

 private:
  Scheduler& scheduler_;
  Objects<MarkRef> events_{"events"};
};

}  // namespace ctxbroker::broker
