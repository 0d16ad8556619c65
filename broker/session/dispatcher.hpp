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

  /// Replies to the call whose background work has ended, if any. Call it after each wake-up.
  void finish_call();
  [[nodiscard]] bool in_call() const { return background_.has_value(); }

  /// The client is gone: lets go of what other sessions may be waiting for.
  void depart();
  void fail_operations_of_dead_ranks() { collectives_.fail_operations_of_dead_ranks(); }

 private:
  template <class Command>
  void execute(Bytes bytes);
  /// Replies with what `produce()` returns or throws, or starts the work of a Later.
  template <class Reply, class Produce>
  void answer(const Produce& produce);
  template <class Reply, class Result>
  void send(Later<Result> later);
  template <class Reply>
  void send(const std::type_identity_t<Reply>& reply);
  template <class Reply>
  void send(const WithTail<Reply>& reply);

  SessionContext context_;
  // Before the services, so that their memory does not wait for a compilation to end.
  std::optional<BackgroundCall> background_;
  std::function<void()> finish_;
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
