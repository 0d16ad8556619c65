// The calls about buffers. The broker reaches all device memory alike, so none is special, and
// a communicator has none of its own.
#include "clientlib/nccl/api.hpp"
#include "clientlib/nccl/group.hpp"

namespace ctxbroker::nccl {

ncclResult_t mem_alloc(void** pointer, std::size_t size) {
  return guarded([&] {
    void*& result = required(pointer, "ptr");
    result = size == 0 ? nullptr : core::pointer_to(cuda::allocate_memory(size));
  });
}

ncclResult_t mem_free(void* pointer) {
  return guarded([&] {
    if (pointer != nullptr) cuda::free_memory(core::address_of(pointer));
  });
}

ncclResult_t register_buffer(ncclComm_t comm, void* buffer, std::size_t /*size*/, void** handle) {
  return guarded([&] {
    std::ignore = Comm::find(comm);
    required(handle, "handle") = buffer;
  });
}

ncclResult_t deregister_buffer(ncclComm_t comm, void* /*handle*/) {
  return guarded([&] { std::ignore = Comm::find(comm); });
}

ncclResult_t suspend(ncclComm_t comm, int flags) {
  return note_result(guarded([&] {
    const std::shared_ptr<Comm> rank = Comm::find(comm);
    if ((flags & kSuspendMemory) != 0) rank->set_suspended(true);
  }));
}

ncclResult_t resume(ncclComm_t comm) {
  return note_result(guarded([&] { Comm::find(comm)->set_suspended(false); }));
}

ncclResult_t get_memory_stat(ncclComm_t comm, MemoryStat stat, std::uint64_t* value) {
  return guarded([&] {
    const std::shared_ptr<Comm> rank = Comm::find(comm);
    if (stat < MemoryStat::kSuspendable || stat > MemoryStat::kTotal) {
      throw Failure(Code::kInvalidValue, "there is no memory statistic ", static_cast<int>(stat));
    }
    required(value, "value") = stat == MemoryStat::kSuspended && rank->suspended() ? 1 : 0;
  });
}

}  // namespace ctxbroker::nccl
