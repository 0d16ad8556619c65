#pragma once

#include "broker/session/services/memory.hpp"
#include "broker/session/services/service.hpp"
#include "broker/session/services/streams.hpp"

namespace ctxbroker::broker {

/// The tensor queues that a session has open.
class TensorQueueService {
 public:
  TensorQueueService(const SessionContext& context, MemoryService& memory, StreamService& streams)
      : context_(context), memory_(memory), streams_(streams) {}

  ipc::Done serve(const ipc::QueueOpen& command, Bytes name);
  void serve(const ipc::QueueClose& command) { queues_.remove(command.queue); }
  ipc::QueuePush::Reply serve(const ipc::QueuePush& command);
  ipc::QueuePop::Reply serve(const ipc::QueuePop& command);

  void close_all() { queues_.clear(); }

 private:
  SessionContext context_;
  MemoryService& memory_;
  StreamService& streams_;
  ObjectTable<std::shared_ptr<TensorQueue>> queues_{"queues"};
};

}  // namespace ctxbroker::broker
