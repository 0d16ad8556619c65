#include "broker/session/services/large_payloads.hpp"

namespace ctxbroker::broker {

void LargePayloadService::serve(const ipc::BlobWrite& command, Bytes piece) {
  if (command.offset == 0) {
    blob_.clear();
    entries_.clear();
  }
  if (command.offset != blob_.size() || blob_.size() + piece.size() > ipc::kMaxBlobBytes) {
    throw Failure(Code::kProtocol, "a piece of the blob is out of place");
  }
  ipc::append(blob_, piece);
  entries_.push_back(journal_.keep());
}

std::vector<std::byte> LargePayloadService::take_blob() {
  taken_ = std::make_shared<std::vector<EntryRef>>(std::exchange(entries_, {}));
  return std::exchange(blob_, {});
}

void LargePayloadService::set_blob(std::vector<std::byte> blob) {
  blob_ = std::move(blob);
  entries_ = {journal_.keep()};
}

WithTail<std::uint64_t> LargePayloadService::serve(const ipc::BlobRead& command) {
  Bytes rest = blob_;
  std::ignore = ipc::take_bytes(rest, command.offset);
  WithTail<std::uint64_t> reply{blob_.size()};
  ipc::append(reply.tail,
              rest.first(std::min(rest.size(), ipc::kMaxReplyBytes - sizeof reply.head)));
  return reply;
}

}  // namespace ctxbroker::broker
