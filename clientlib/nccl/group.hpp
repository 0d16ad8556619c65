// This thread's calls between ncclGroupStart and ncclGroupEnd. Outside those, each is a group.
#pragma once

#include "clientlib/nccl/comm.hpp"

namespace ctxbroker::nccl {

/// Checks the operation, and queues it on the stream when the group ends. `launch_event`, if there
/// is one, is recorded on the stream just before the group.
void queue_operation(const std::shared_ptr<Comm>& comm, const ipc::Operation& operation,
                     cudaStream_t stream, cudaEvent_t launch_event);

/// Has the end of the group wait for this new rank to join, if it blocks. Returns the result of the
/// call that made it.
[[nodiscard]] ncclResult_t await_join(const std::shared_ptr<Comm>& comm);

/// Returns `result`. If that is an error, the open group will end with it, and queue nothing.
ncclResult_t note_result(ncclResult_t result) noexcept;

}  // namespace ctxbroker::nccl
