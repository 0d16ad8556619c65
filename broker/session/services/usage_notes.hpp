#pragma once

#include "broker/session/services/service.hpp"

namespace ctxbroker::broker {

/// Records what a client says about itself for `ctxbroker ps` and `status`.
class UsageNoteService {
 public:
  explicit UsageNoteService(const SessionContext& context)
      : activity_(context.client.activity),
        refusals_(context.worker.refusals),
        journal_(context.journal) {}

  void serve(const ipc::NoteRefusal& command, Bytes call) const {
    activity_.refused_calls += command.count;
    refusals_.add(ipc::as_text(call), command.count);
  }
  void serve(const ipc::NoteDevice& command) {
    activity_.note_device(command.ordinal);
    devices_[command.ordinal] = journal_.keep();
  }

 private:
  ClientActivity& activity_;
  UnsupportedCallCounts& refusals_;
  SessionJournal& journal_;
  std::map<std::uint8_t, EntryRef> devices_;
};

}  // namespace ctxbroker::broker
