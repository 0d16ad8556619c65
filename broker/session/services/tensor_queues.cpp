#include "broker/session/services/tensor_queues.hpp"

namespace ctxbroker::broker {

ipc::Done TensorQueueService::serve(const ipc::QueueOpen& command, Bytes name) {
  if (name.empty() || name.size() > ipc::kMaxQueueName) {
    throw Failure(Code::kInvalidValue, "a queue's name must have 1 to ", ipc::kMaxQueueName,
                  " bytes");
  }
  if (command.capacity == 0 || command.capacity > ipc::kMaxQueueCapacity) {
    throw Failure(Code::kInvalidValue, "a queue's capacity must be 1 to ", ipc::kMaxQueueCapacity);
  }
  queues_.add(command.queue,
              context_.worker.queues.find_or_add(std::string(ipc::as_text(name)), [&] {
                return std::make_shared<TensorQueue>(command.capacity);
              }));
  return {};
}

ipc::QueuePush::Reply TensorQueueService::serve(const ipc::QueuePush& command) {
  TensorQueue::Entry entry{command.address != 0 ? memory_.block_at(command.address) : nullptr,
                           streams_.mark_of(command.event), command.label};
  const bool pushed = queues_.at(command.queue)->push(std::move(entry), context_.control_writer);
  context_.client.activity.queue_wait =
      pushed ? ClientActivity::QueueWait::kNone : ClientActivity::QueueWait::kForRoom;
  return {pushed ? 1U : 0U};
}

ipc::QueuePop::Reply TensorQueueService::serve(const ipc::QueuePop& command) {
  ipc::QueuePop::Reply reply{};
  const auto take = [&](const TensorQueue::Entry& entry) {
    streams_.set_mark(command.event, entry.ready);
    if (entry.block) reply.placement = memory_.open(entry.block);
    reply.label = entry.label;
    reply.found = reply.placement.range_needed == 0 ? 1 : 0;
    return reply.found != 0;
  };
  queues_.at(command.queue)->pop(take, context_.control_writer);
  context_.client.activity.queue_wait =
      reply.found != 0 ? ClientActivity::QueueWait::kNone : ClientActivity::QueueWait::kForTensor;
  return reply;
}

}  // namespace ctxbroker::broker
