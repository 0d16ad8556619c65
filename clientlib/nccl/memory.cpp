// The calls about buffers. The broker reaches all device memory alike, so none is special.
#include "clientlib/nccl/api.hpp"
#include "clientlib/nccl/comm.hpp"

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

}  // namespace ctxbroker::nccl
