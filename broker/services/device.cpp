#include "broker/services/device.hpp"

namespace ctxbroker::broker {

void DeviceService::serve(const ipc::BlobWrite& command, Bytes part) {
  if (command.offset == 0) blob_.clear();
  if (command.offset != blob_.size() || blob_.size() + part.size() > ipc::kMaxBlobBytes) {
    throw Failure(Code::kProtocol, "a part of the blob is out of place");
  }
  ipc::append(blob_, part);
}

WithTail<std::uint64_t> DeviceService::serve(const ipc::BlobRead& command) {
  Bytes rest = blob_;
  std::ignore = ipc::take_bytes(rest, command.offset);
  WithTail<std::uint64_t> reply{blob_.size()};
  ipc::append(reply.tail,
              rest.first(std::min(rest.size(), ipc::kMaxReplyBytes - sizeof reply.head)));
  return reply;
}

}  // namespace ctxbroker::broker
