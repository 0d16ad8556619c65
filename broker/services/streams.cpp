#include "broker/services/streams.hpp"

namespace ctxbroker::broker {

ipc::Done StreamService::serve(const ipc::Poll& command) {
  scheduler_.poll_exactly(command.slot, command.position);
  return {};
}

void StreamService::serve(const ipc::EventRecord& command) {
  set_mark(command.event, scheduler_.record(command.stream, command.timing != 0));
}

void StreamService::serve(const ipc::EventWait& command) {
  scheduler_.wait(command.stream, mark_of(command.event));
}

float StreamService::serve(const ipc::EventElapsed& command) {
  const EventRef start = mark_of(command.start)->read().event;
  const EventRef end = mark_of(command.end)->read().event;
  if (!start || !end) throw Failure(Code::kInvalidHandle, "an event has no time yet");
  return end->milliseconds_since(*start);
}

void StreamService::serve(const ipc::EventDestroy& command) {
  if (events_.find(command.event) != nullptr) events_.remove(command.event);
}

void StreamService::set_mark(ipc::Id event, MarkRef mark) {
  if (MarkRef* const current = events_.find(event)) {
    *current = std::move(mark);
  } else {
    events_.add(event, std::move(mark));
  }
}

}  // namespace ctxbroker::broker
