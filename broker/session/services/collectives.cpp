#include "broker/session/services/collectives.hpp"

#include <utility>

#include "ipc/commands/operation.hpp"

namespace ctxbroker::broker {

std::shared_ptr<Communicator> CollectiveService::create(const ipc::CommJoin& command,
                                                        Bytes libraries) {
  constexpr std::size_t kRemembered = 65536;
  WorkerState& worker = context_.worker;
  if (!worker.spent_ids.insert(command.token).second) {
    throw Failure(Code::kMismatch,
                  "the ranks that used this communicator id are gone; generate a new one");
  }
  worker.spent_order.push_back(command.token);
  if (worker.spent_order.size() > kRemembered) {
    worker.spent_ids.erase(worker.spent_order.front());
    worker.spent_order.pop_front();
  }
  auto communicator = std::make_shared<Communicator>(command.size, worker.time);
  if (command.size > 1 && command.rendezvous) {
    communicator->attach(
        worker.network.find_peers(command, std::string(ipc::as_text(libraries)), communicator));
  }
  return communicator;
}

ipc::Done CollectiveService::serve(const ipc::CommJoin& command, Bytes libraries) {
  if (command.size == 0 || command.size > ipc::kMaxWorldSize) {
    throw Failure(Code::kInvalidValue, "a communicator cannot have ",
                  static_cast<std::int32_t>(command.size), " ranks; use 1 to ", ipc::kMaxWorldSize);
  }
  if (command.rank >= command.size) {
    throw Failure(Code::kInvalidValue, "there is no rank ", static_cast<std::int32_t>(command.rank),
                  " among ", command.size, "; use 0 to ", command.size - 1);
  }
  ranks_.check_new(command.comm);
  auto communicator = context_.worker.communicators.find_or_add(
      command.token, [&] { return create(command, libraries); });
  communicator->join(command.rank, command.size, context_.control_writer);
  context_.client.activity.note_rank(communicator, command.rank);
  ranks_.add(command.comm, {std::move(communicator), command.rank});
  return {};
}

WithTail<ipc::CommStatus::Reply> CollectiveService::serve(const ipc::CommStatus& command) {
  const JoinedRank& joined = ranks_.at(command.comm);
  const Communicator::Status status = joined.communicator->status(joined.rank);
  WithTail<ipc::CommStatus::Reply> reply{{status.complete ? 1U : 0U}};
  ipc::append(reply.tail, ipc::text_bytes(status.missing));
  return reply;
}

ipc::Endpoint CollectiveService::serve(const ipc::CommLocate& command) {
  return ranks_.at(command.comm).communicator->locate(command.rank);
}

ipc::Done CollectiveService::serve(const ipc::CommAbort& command) {
  const JoinedRank& joined = ranks_.at(command.comm);
  joined.communicator->depart(joined.rank, Departure::kAbort);
  return {};
}

void CollectiveService::serve(const ipc::CommLeave& command) {
  const JoinedRank& joined = departed_.emplace_back(ranks_.remove(command.comm));
  joined.communicator->depart(joined.rank, Departure::kLeave);
  std::erase_if(departed_,
                [](const JoinedRank& old) { return !old.communicator->has_pending(old.rank); });
}

void CollectiveService::serve(const ipc::CommPost& command) {
  if (group_.size() >= ipc::kMaxGroupOperations) {
    throw Failure(Code::kLimit, "a group may have ", ipc::kMaxGroupOperations, " operations");
  }
  group_.push_back(command);
  if (command.more == 0) post_group(std::exchange(group_, {}));
}

void CollectiveService::post_group(const std::vector<ipc::CommPost>& group) {
  for (const ipc::CommPost& post : group) {
    const JoinedRank& joined = ranks_.at(post.comm);
    const ipc::Footprint footprint =
        ipc::check_operation(post.operation, joined.rank, joined.communicator->size());
    memory_.check(post.operation.input, footprint.input_bytes);
    memory_.check(post.operation.output, footprint.output_bytes);
    memory_.check(post.operation.scale, footprint.scale_bytes);
  }
  // All arrive before any waits, so their order within the group cannot deadlock. Whatever has
  // arrived must be waited for even after a failure, as another rank may run it on our memory.
  std::vector<MarkRef> done;
  const auto wait_for_all = [&] {
    for (std::size_t i = 0; i < done.size(); ++i) {
      context_.sequencer.wait(group[i].stream, done[i], group.size() == 1);
    }
  };
  try {
    for (const ipc::CommPost& post : group) {
      const JoinedRank& joined = ranks_.at(post.comm);
      Communicator::Posted posted = joined.communicator->post(joined.rank, post.operation);
      const WorkKind kind(WorkKind::Family::kCollective, post.comm, post.operation.count);
      context_.sequencer.arrive(post.stream, kind, std::move(posted.arrive));
      done.push_back(std::move(posted.done));
    }
  } catch (...) {
    wait_for_all();
    throw;
  }
  wait_for_all();
}

void CollectiveService::depart_from_all() {
  for (auto& [id, joined] : ranks_) departed_.push_back(std::move(joined));
  ranks_.clear();
  for (const JoinedRank& joined : departed_) {
    joined.communicator->depart(joined.rank, Departure::kDeath);
  }
}

void CollectiveService::fail_operations_of_dead_ranks() {
  for (const JoinedRank& joined : departed_)
    joined.communicator->fail_operations_of_dead_ranks(kDeadRankGrace);
}

}  // namespace ctxbroker::broker
