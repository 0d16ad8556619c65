#pragma once

#include "broker/session/services/service.hpp"

namespace ctxbroker::broker {

/// Records what a client says about itself for `ctxbroker ps` and `status`.
class UsageNoteService {
 public:
  explicit UsageNoteService(const SessionContext& context)
      : activity_(context.client.activity), refusals_(context.worker.refusals) {}

  void serve(const ipc::NoteRefusal& command, Bytes call) const {
    activity_.refused_calls += command.count;
    refusals_.add(ipc::as_text(call), command.count);
  }
  void serve(const ipc::NoteDevice& command) const { activity_.note_device(command.ordinal); }

 private:
  ClientActivity& activity_;
  UnsupportedCallCounts& refusals_;
};

}  // namespace ctxbroker::broker
