#pragma once

#include "broker/session/services/service.hpp"

namespace ctxbroker::broker {

/// Streams, events and gates.
class StreamService {
 public:
  explicit StreamService(const SessionContext& context)
      : sequencer_(context.sequencer), shared_events_(context.worker.events) {}

  void serve(const ipc::StreamOpen& command) { sequencer_.open(command.slot, command.priority); }
  void serve(const ipc::StreamClose& command) { sequencer_.close(command.stream); }
  void serve(const ipc::Watch& command) { sequencer_.watch(command.slot, command.position); }
  ipc::Done serve(const ipc::Poll& command);
  ipc::Done serve(const ipc::Flush& /*command*/) {
    sequencer_.poll();
    return {};
  }
  void serve(const ipc::Resume& /*command*/) {}
  void serve(const ipc::EventRecord& command);
  void serve(const ipc::EventWait& command);
  float serve(const ipc::EventElapsed& command);
  void serve(const ipc::EventDestroy& command);
  ipc::Done serve(const ipc::EventShare& command);
  std::uint32_t serve(const ipc::EventPoll& command);
  void serve(const ipc::GateWait& command);
  void serve(const ipc::GateOpen& command) { gates_.remove(command.gate)->issue(nullptr); }

  /// The mark of the event's latest record.
  [[nodiscard]] MarkRef mark_of(ipc::Id event) { return events_.at(event)->mark(); }
  void set_mark(ipc::Id event, MarkRef mark);

  /// The client is gone, so its host functions will never run.
  void depart();

 private:
  StreamSequencer& sequencer_;
  WeakRegistry<ipc::Token, ClientEvent>& shared_events_;
  ObjectTable<std::shared_ptr<ClientEvent>> events_{"events"};
  ObjectTable<MarkRef> gates_{"host functions"};
};

}  // namespace ctxbroker::broker
