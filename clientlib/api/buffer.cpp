#include "clientlib/api/access.hpp"

namespace ctxbroker {
namespace {

struct HandleLayout {
  std::array<char, 8> magic = {'c', 't', 'x', 'b', 'm', 'e', 'm', '1'};
  ipc::Token token;
};

Buffer allocate(const Session& session, std::size_t bytes, bool exportable) {
  return guarded([&] {
    const core::SessionRef& core = Access::core(session);
    core->channel.check();
    if (bytes == 0) return Buffer();
    return Access::make_buffer(
        std::make_shared<core::Allocation>(core, core->memory.allocate(bytes, exportable)));
  });
}

template <class Command>
Buffer import(const Session& session, const Command& command) {
  const core::SessionRef& core = Access::core(session);
  const ipc::Placement placement = core->memory.place([&] { return core->channel.call(command); });
  return Access::make_buffer(std::make_shared<core::Allocation>(core, placement));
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
    ipc::Bytes bytes = handle.bytes;
    const auto layout = ipc::take<HandleLayout>(bytes);
    if (layout.magic != HandleLayout().magic) {
      throw Failure(Code::kNotFound, "these bytes are not a handle from Buffer::ipc_handle()");
    }
    return import(session, ipc::Import{layout.token});
  });
}

Buffer Buffer::open(const Session& session, const CudaIpcHandle& handle) {
  return guarded([&] { return import(session, ipc::ImportFromCuda{handle.bytes}); });
}

IpcHandle Buffer::ipc_handle() const {
  return guarded([&] {
    const core::Allocation& own = *live(allocation_, "Buffer");
    const HandleLayout layout{.token = own.session->channel.call(ipc::Export{own.address})};
    IpcHandle handle;
    std::ranges::copy(ipc::bytes_of(layout), handle.bytes.begin());
    return handle;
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
    memory_.reset(core::pointer_to(core->pinned.allocate(bytes)), [core, bytes](void* memory) {
      core->channel.quietly([&] {
        core->progress.wait_for_all();
        core->pinned.free(core::address_of(memory), bytes);
      });
    });
  });
}

}  // namespace ctxbroker
