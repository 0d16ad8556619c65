// The calls that move and combine data.
#include <cstring>

#include "clientlib/nccl/api.hpp"
#include "clientlib/nccl/group.hpp"
#include "ipc/commands/operation.hpp"

namespace ctxbroker::nccl {
namespace {

using Kind = ipc::OperationKind;

struct Call {
  Kind kind;
  const void* input;
  void* output;
  std::size_t count;
  ncclDataType_t type;
  int peer = 0;
  std::optional<ncclRedOp_t> op;  // Nothing for a call that only moves data.
};

std::uint8_t element_of(ncclDataType_t type) {
  if (static_cast<unsigned>(type) < ncclNumTypes) return static_cast<std::uint8_t>(type);
  throw Failure(Code::kInvalidValue, "there is no dtype ", type);
}

/// All else in a config tunes NVIDIA's kernels.
cudaEvent_t launch_event_of(const CollConfig* config) {
  if (config == nullptr) return nullptr;
  check_initialized(config->header.magic, "NCCL_COLLCONFIG_INITIALIZER");
  return config->header.size >= sizeof(CollConfig) ? config->launch_event : nullptr;
}

ncclResult_t queue(ncclComm_t handle, cudaStream_t stream, const Call& call,
                   const CollConfig* config = nullptr) {
  return note_result(guarded([&] {
    const std::shared_ptr<Comm> comm = Comm::find(handle);
    ipc::Operation operation{.input = core::address_of(call.input),
                             .output = core::address_of(call.output),
                             .count = call.count,
                             .peer = static_cast<std::uint32_t>(call.peer),
                             .kind = call.kind,
                             .element = element_of(call.type),
                             .fold = ipc::kAsBytes};
    if (call.op) comm->fold(operation, *call.op);
    queue_operation(comm, operation, stream, launch_event_of(config));
  }));
}

}  // namespace

ncclResult_t create_scaled_sum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                               ncclScalarResidence_t residence, ncclComm_t comm) {
  return guarded([&] {
    const std::byte& first = required(static_cast<const std::byte*>(scalar), "scalar");
    ipc::Operation scaling{.element = element_of(type)};
    if (residence == ncclScalarDevice) {
      scaling.scale_is_address = 1;
      scaling.scale = core::address_of(&first);
    } else {
      std::memcpy(&scaling.scale, &first, ipc::element_size(scaling.element));
    }
    ncclRedOp_t& result = required(op, "op");
    result = Comm::find(comm)->add_scaled_sum(scaling);
  });
}

ncclResult_t destroy_scaled_sum(ncclRedOp_t op, ncclComm_t comm) {
  return guarded([&] { Comm::find(comm)->remove_scaled_sum(op); });
}

ncclResult_t all_reduce(const void* input, void* output, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return all_reduce_config(input, output, count, type, op, comm, stream, nullptr);
}

ncclResult_t all_reduce_config(const void* input, void* output, std::size_t count,
                               ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream, const CollConfig* config) {
  return queue(comm, stream, {Kind::kAllReduce, input, output, count, type, 0, op}, config);
}

ncclResult_t reduce(const void* input, void* output, std::size_t count, ncclDataType_t type,
                    ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return reduce_config(input, output, count, type, op, root, comm, stream, nullptr);
}

ncclResult_t reduce_config(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
                           const CollConfig* config) {
  return queue(comm, stream, {Kind::kReduce, input, output, count, type, root, op}, config);
}

ncclResult_t reduce_scatter(const void* input, void* output, std::size_t count, ncclDataType_t type,
                            ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reduce_scatter_config(input, output, count, type, op, comm, stream, nullptr);
}

ncclResult_t reduce_scatter_config(const void* input, void* output, std::size_t count,
                                   ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                   cudaStream_t stream, const CollConfig* config) {
  return queue(comm, stream, {Kind::kReduceScatter, input, output, count, type, 0, op}, config);
}

ncclResult_t broadcast_in_place(void* buffer, std::size_t count, ncclDataType_t type, int root,
                                ncclComm_t comm, cudaStream_t stream) {
  return broadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t broadcast(const void* input, void* output, std::size_t count, ncclDataType_t type,
                       int root, ncclComm_t comm, cudaStream_t stream) {
  return broadcast_config(input, output, count, type, root, comm, stream, nullptr);
}

ncclResult_t broadcast_config(const void* input, void* output, std::size_t count,
                              ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream,
                              const CollConfig* config) {
  return queue(comm, stream, {Kind::kBroadcast, input, output, count, type, root}, config);
}

ncclResult_t all_gather(const void* input, void* output, std::size_t count, ncclDataType_t type,
                        ncclComm_t comm, cudaStream_t stream) {
  return all_gather_config(input, output, count, type, comm, stream, nullptr);
}

ncclResult_t all_gather_config(const void* input, void* output, std::size_t count,
                               ncclDataType_t type, ncclComm_t comm, cudaStream_t stream,
                               const CollConfig* config) {
  return queue(comm, stream, {Kind::kAllGather, input, output, count, type}, config);
}

ncclResult_t all_to_all(const void* input, void* output, std::size_t count, ncclDataType_t type,
                        ncclComm_t comm, cudaStream_t stream) {
  return all_to_all_config(input, output, count, type, comm, stream, nullptr);
}

ncclResult_t all_to_all_config(const void* input, void* output, std::size_t count,
                               ncclDataType_t type, ncclComm_t comm, cudaStream_t stream,
                               const CollConfig* config) {
  return queue(comm, stream, {Kind::kAllToAll, input, output, count, type}, config);
}

ncclResult_t gather(const void* input, void* output, std::size_t count, ncclDataType_t type,
                    int root, ncclComm_t comm, cudaStream_t stream) {
  return gather_config(input, output, count, type, root, comm, stream, nullptr);
}

ncclResult_t gather_config(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream,
                           const CollConfig* config) {
  return queue(comm, stream, {Kind::kGather, input, output, count, type, root}, config);
}

ncclResult_t scatter(const void* input, void* output, std::size_t count, ncclDataType_t type,
                     int root, ncclComm_t comm, cudaStream_t stream) {
  return scatter_config(input, output, count, type, root, comm, stream, nullptr);
}

ncclResult_t scatter_config(const void* input, void* output, std::size_t count, ncclDataType_t type,
                            int root, ncclComm_t comm, cudaStream_t stream,
                            const CollConfig* config) {
  return queue(comm, stream, {Kind::kScatter, input, output, count, type, root}, config);
}

ncclResult_t send(const void* input, std::size_t count, ncclDataType_t type, int peer,
                  ncclComm_t comm, cudaStream_t stream) {
  return queue(comm, stream, {Kind::kSend, input, nullptr, count, type, peer});
}

ncclResult_t receive(void* output, std::size_t count, ncclDataType_t type, int peer,
                     ncclComm_t comm, cudaStream_t stream) {
  return queue(comm, stream, {Kind::kReceive, nullptr, output, count, type, peer});
}

}  // namespace ctxbroker::nccl
