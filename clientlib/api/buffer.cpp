#include "clientlib/api/access.hpp"
#include "clientlib/core/ipc_handles.hpp"

namespace ctxbroker {
namespace {

Buffer allocate(const Session& session, std::size_t bytes, bool exportable) {
  return guarded([&] {
    const core::SessionRef& core = Access::core(session);
    core->channel.check();
    if (bytes == 0) return Buffer();
    return Access::make_buffer(
        std::make_shared<core::Allocation>(core, core->memory.allocate(bytes, exportable)));
  });
}

}  // namespace

DeviceSpan DeviceSpan::subspan(std::size_t offset, std::size_t bytes) const {
  if (offset > size || bytes > size - offset) {
    throw Error(ErrorCode::kInvalidArgument,
                ipc::text(bytes, " bytes at offset ", offset, " do not fit in a span of ", size));
  }
  return {core::pointer_to(core::address_of(data) + offset), bytes};
}

Buffer::Buffer(const Session& session, std::size_t bytes)
    : Buffer(allocate(session, bytes, false)) {}

Buffer Buffer::exportable(const Session& session, std::size_t bytes) {
  return allocate(session, bytes, true);
}

Buffer Buffer::open(const Session& session, const IpcHandle& handle) {
  return guarded([&] {
    const auto token = core::token_in(handle.bytes, core::HandleKind::kMemory);
    if (!token)
      throw Failure(Code::kNotFound, "these bytes are not a handle from Buffer::ipc_handle()");
    return Access::make_buffer(core::import_memory(Access::core(session), ipc::Import{*token}));
  });
}

Buffer Buffer::open(const Session& session, const CudaIpcHandle& handle) {
  return guarded([&] {
    return Access::make_buffer(
        core::import_memory(Access::core(session), ipc::ImportFromCuda{handle.bytes}));
  });
}

IpcHandle Buffer::ipc_handle() const {
  return guarded([&] {
    const core::Allocation& own = *live(allocation_, "Buffer");
    return IpcHandle{core::export_memory(*own.session, own.address)};
  });
}

CudaIpcHandle Buffer::cuda_ipc_handle() const {
  return guarded([&] {
    const core::Allocation& own = *live(allocation_, "Buffer");
    if (!own.session->device().shares_with_cuda) {
      throw Failure(Code::kNotSupported, "the host driver has no CUDA IPC handles; use a GPU");
    }
    return CudaIpcHandle{own.session->channel.call(ipc::ExportToCuda{own.address})};
  });
}

PinnedBuffer::PinnedBuffer(const Session& session, std::size_t bytes) : size_(bytes) {
  if (bytes == 0) return;
  guarded([&] {
    const core::SessionRef& core = Access::core(session);
    memory_.reset(core::pointer_to(core->pinned.allocate(bytes)), [core](void* memory) {
      core->channel.quietly([&] {
        core->progress.wait_for_all();
        core->pinned.free(core::address_of(memory));
      });
    });
  });
}

}  // namespace ctxbroker
