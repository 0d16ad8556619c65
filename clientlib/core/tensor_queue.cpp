#include "clientlib/core/tensor_queue.hpp"

#include "clientlib/core/event.hpp"

namespace ctxbroker::core {

Queue::Queue(SessionRef session, std::string_view name, std::size_t capacity)
    : session_(std::move(session)) {
  // One byte over the limit is enough for the broker to refuse it.
  session_->channel.call(ipc::QueueOpen{id_, capacity},
                         ipc::text_bytes(name.substr(0, ipc::kMaxQueueName + 1)));
}

bool Queue::push(const Entry& entry, Stream& stream, Clock::time_point deadline) {
  session_->check_owns(stream.session(), "the stream");
  if (entry.allocation) session_->check_owns(*entry.allocation->session, "the tensor");
  session_->progress.check_not_stalled(stream.end());
  Event ready(session_, false);
  ready.record(stream);
  const ipc::QueuePush command{id_, ready.id(), entry.allocation ? entry.allocation->address : 0,
                               entry.label};
  return session_->channel.retry([&] { return session_->channel.call(command).accepted != 0; },
                                 deadline);
}

std::optional<Queue::Entry> Queue::pop(Stream& stream, Clock::time_point deadline) {
  session_->check_owns(stream.session(), "the stream");
  stream.make_room();  // Now, as a failure after the pop would lose the entry.
  const Event ready(session_, false);
  ipc::QueuePop::Reply reply{};
  const auto attempt = [&] {
    session_->memory.place([&] {
      reply = session_->channel.call(ipc::QueuePop{id_, ready.id()});
      return reply.placement;
    });
    return reply.found != 0;
  };
  if (!session_->channel.retry(attempt, deadline)) return std::nullopt;
  stream.push(session_->channel.lock(), ipc::EventWait{.event = ready.id()});
  Entry entry{nullptr, reply.label};
  if (reply.placement.address != 0)
    entry.allocation = std::make_shared<Allocation>(session_, reply.placement);
  return entry;
}

}  // namespace ctxbroker::core
