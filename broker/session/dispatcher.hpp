#pragma once

#include "broker/session/services/collectives.hpp"
#include "broker/session/services/context_limits.hpp"
#include "broker/session/services/graphs.hpp"
#include "broker/session/services/large_payloads.hpp"
#include "broker/session/services/launches_and_copies.hpp"
#include "broker/session/services/memory.hpp"
#include "broker/session/services/modules.hpp"
#include "broker/session/services/streams.hpp"
#include "broker/session/services/tensor_queues.hpp"
#include "broker/session/services/usage_notes.hpp"
#include "broker/session/services/virtual_memory.hpp"
#include "ipc/ring.hpp"

namespace ctxbroker::broker {

/// Decodes a session's records and hands each to its service. A dispatcher owns all the session's
/// objects, so destroy the dispatcher only when the session's work has finished.
class Dispatcher {
 public:
  explicit Dispatcher(const SessionContext& context) : context_(context) {}

  /// Replies to a call. Throws whatever ends the session.
  void execute(const ipc::Record& record);

  /// The client is gone: lets go of what other sessions may be waiting for.
  void depart();
  void fail_operations_of_dead_ranks() { collectives_.fail_operations_of_dead_ranks(); }

 private:
  template <class Command>
  void execute(Bytes bytes);

  SessionContext context_;
  StreamService streams_{context_};
  MemoryService memory_{context_};
  VirtualMemoryService virtual_memory_{context_, memory_};
  LargePayloadService blobs_;
  ContextLimitService context_limits_{context_};
  UsageNoteService usage_notes_{context_};
  ModuleService modules_{context_, memory_, blobs_};
  LaunchAndCopyService work_{context_, memory_, modules_};
  GraphService graphs_{context_, memory_, modules_, blobs_};
  TensorQueueService queues_{context_, memory_, streams_};
  CollectiveService collectives_{context_, memory_};
};

}  // namespace ctxbroker::broker
