#include "clientlib/nccl/group.hpp"

#include <utility>

#include "clientlib/nccl/api.hpp"
#include "ipc/commands/operation.hpp"

namespace ctxbroker::nccl {
namespace {

/// The operations of one device, each with its stream.
struct Batch {
  std::vector<core::Communicator::Pending> operations;
  std::vector<cudaStream_t> streams;
};

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  std::size_t operations = 0;
  std::map<int, Batch> batches;
  std::vector<std::pair<cudaEvent_t, cudaStream_t>> launch_events;
  std::vector<std::shared_ptr<Comm>> joining;
};

Group& group() {
  thread_local Group own;
  return own;
}

void submit(int ordinal, Batch batch) {
  cuda::submit(ordinal, batch.streams,
               [unbound = std::move(batch.operations)](
                   std::span<const std::shared_ptr<core::Stream>> streams) {
                 std::vector<core::Communicator::Pending> operations = unbound;
                 for (std::size_t i = 0; i < operations.size(); ++i)
                   operations[i].stream = streams[i];
                 core::Communicator::post(operations);
               });
}

ncclResult_t run_unless_open() {
  if (group().depth > 0) return ncclSuccess;
  Group ended = std::exchange(group(), {});
  if (ended.error != ncclSuccess) return ended.error;
  for (const auto& [event, stream] : ended.launch_events) cuda::record_event(event, stream);
  for (auto& entry : ended.batches) submit(entry.first, std::move(entry.second));
  ncclResult_t result = ncclSuccess;
  for (const std::shared_ptr<Comm>& comm : ended.joining) {
    if (comm->blocking()) {
      comm->joined();
    } else {
      result = ncclInProgress;
    }
  }
  return result;
}

void close_level() {
  if (group().depth == 0)
    throw Failure(Code::kMismatch, "no ncclGroupStart goes with this end of a group");
  --group().depth;
}

}  // namespace

void queue_operation(const std::shared_ptr<Comm>& comm, const ipc::Operation& operation,
                     cudaStream_t stream, cudaEvent_t launch_event) {
  std::shared_ptr<core::Communicator> rank = comm->usable();
  rank->check_operation(operation);
  if (launch_event != nullptr) group().launch_events.emplace_back(launch_event, stream);
  // NCCL drops an empty collective, so other ranks need not call it. An empty send is still paired.
  if (operation.count == 0 && !ipc::is_point_to_point(operation)) {
    run_unless_open();
    return;
  }
  if (++group().operations > ipc::kMaxGroupOperations) {
    throw Failure(Code::kLimit, "a group may have ", ipc::kMaxGroupOperations, " operations");
  }
  Batch& batch = group().batches[comm->device().ordinal];
  batch.operations.push_back({std::move(rank), operation});
  batch.streams.push_back(stream);
  run_unless_open();
}

ncclResult_t await_join(const std::shared_ptr<Comm>& comm) {
  group().joining.push_back(comm);
  return run_unless_open();
}

ncclResult_t note_result(ncclResult_t result) noexcept {
  if (group().depth > 0 && group().error == ncclSuccess && result != ncclInProgress)
    group().error = result;
  return result;
}

ncclResult_t group_start() {
  ++group().depth;
  return ncclSuccess;
}

ncclResult_t group_end() {
  return guarded([] {
    close_level();
    return run_unless_open();
  });
}

ncclResult_t group_simulate_end(ncclSimInfo_t* /*estimate*/) {
  // There is no estimate to give, but the caller's group must still end without running.
  return guarded([] {
    close_level();
    if (group().depth == 0) group() = {};
    return note_result(refuse("ncclGroupSimulateEnd"));
  });
}

}  // namespace ctxbroker::nccl
