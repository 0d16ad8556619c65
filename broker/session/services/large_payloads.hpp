#pragma once

#include <utility>

#include "broker/session/services/service.hpp"

namespace ctxbroker::broker {

/// The session's blob: a command's input or output that is too large for one record of the ring.
class LargePayloadService {
 public:
  explicit LargePayloadService(const SessionContext& context) : journal_(context.journal) {}

  void serve(const ipc::BlobWrite& command, Bytes piece);
  WithTail<std::uint64_t> serve(const ipc::BlobRead& command);

  /// The journal keeps the blob until the call has been answered.
  [[nodiscard]] std::vector<std::byte> take_blob();
  /// Keeps the taken blob in the journal for longer, for a call that is to be replayed.
  [[nodiscard]] Lease keep_taken() const { return taken_; }
  void end_call() { taken_.reset(); }

  /// The journal keeps the call that has made it.
  void set_blob(std::vector<std::byte> blob);

 private:
  SessionJournal& journal_;
  std::vector<std::byte> blob_;
  std::vector<EntryRef> entries_;
  Lease taken_;
};

}  // namespace ctxbroker::broker
