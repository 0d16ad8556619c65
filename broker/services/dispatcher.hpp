#pragma once

#include "broker/services/collectives.hpp"
#include "broker/services/device.hpp"
#include "broker/services/graphs.hpp"
#include "broker/services/memory.hpp"
#include "broker/services/modules.hpp"
#include "broker/services/queues.hpp"
#include "broker/services/streams.hpp"
#include "broker/services/virtual_memory.hpp"
#include "broker/services/work.hpp"
#include "ipc/ring.hpp"

namespace ctxbroker::broker {

/// Decodes a session's records and hands each to its service. It owns all the session's objects,
/// so destroy it only when the session's work has finished.
class Dispatcher {
 public:
  explicit Dispatcher(const SessionContext& context) : context_(context) {}

  /// Replies to a call. Throws whatever ends the session.
  void execute(const ipc::Record& record);

  /// The client is gone: lets go of what other sessions may be waiting for.
  void part();
  void fail_orphans() { collectives_.fail_orphans(); }

 private:
  template <class Command>
  void execute(Bytes bytes);

  SessionContext context_;
  StreamService streams_{context_};
  MemoryService memory_{context_};
  VirtualMemoryService virtual_memory_{context_, memory_};
  DeviceService device_{context_};
  ModuleService modules_{context_, memory_, device_};
  WorkService work_{context_, memory_, modules_};
  GraphService graphs_{context_, memory_, modules_, device_};
  QueueService queues_{context_, memory_, streams_};
  CollectiveService collectives_{context_, memory_};
};

}  // namespace ctxbroker::broker
