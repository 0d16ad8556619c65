#include "broker/session/services/streams.hpp"

namespace ctxbroker::broker {

ipc::Done StreamService::serve(const ipc::Poll& command) {
  sequencer_.poll_exactly(command.slot, command.position);
  return {};
}

void StreamService::serve(const ipc::EventRecord& command) {
  set_mark(command.event, sequencer_.record(command.stream, command.timing != 0));
}

void StreamService::serve(const ipc::EventWait& command) {
  sequencer_.wait(command.stream, mark_of(command.event));
}

float StreamService::serve(const ipc::EventElapsed& command) {
  const DriverEventRef start = mark_of(command.start)->read().event;
  const DriverEventRef end = mark_of(command.end)->read().event;
  if (!start || !end) throw Failure(Code::kInvalidHandle, "an event has no time yet");
  return end->milliseconds_since(*start);
}

void StreamService::serve(const ipc::EventDestroy& command) {
  if (events_.find(command.event) == nullptr) return;
  // Whoever opens a shared event later must find its record for as long as that may be running.
  if (const auto event = events_.remove(command.event); event->shared) sequencer_.retire(event);
}

ipc::Done StreamService::serve(const ipc::EventShare& command) {
  events_.add(command.event, shared_events_.find_or_add(command.token, [] {
    auto finished = std::make_shared<Mark>();
    finished->issue(nullptr);
    return std::make_shared<ClientEvent>(std::move(finished), true);
  }));
  return {};
}

std::uint32_t StreamService::serve(const ipc::EventPoll& command) {
  const Mark::State state = mark_of(command.event)->read();
  if (state.stall) throw Failure(*state.stall);
  return state.issued && (!state.event || state.event->finished()) ? 1 : 0;
}

void StreamService::serve(const ipc::GateWait& command) {
  sequencer_.wait(command.stream, gates_.add(command.gate, std::make_shared<Mark>()));
}

void StreamService::set_mark(ipc::Id event, MarkRef mark) {
  if (const auto* const known = events_.find(event)) {
    (*known)->set_mark(std::move(mark));
  } else {
    events_.add(event, std::make_shared<ClientEvent>(std::move(mark), false));
  }
}

void StreamService::depart() {
  const auto failure = std::make_shared<const Failure>(
      Code::kPeerFailed, "a client exited before its host function ran");
  for (const auto& [id, gate] : gates_) gate->stall(failure);
}

}  // namespace ctxbroker::broker
