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

std::uint64_t DeviceService::serve(const ipc::LimitRaise& command) {
  // The buffer of device printf and the heap of device malloc are device memory.
  const bool is_memory = command.limit == 1 || command.limit == 2;
  Driver& driver = context_.shared.driver;
  const std::uint64_t before = driver.raise_limit(command.limit, 0);
  if (command.at_least <= before) return before;
  if (is_memory && command.at_least > driver.device().memory_bytes) {
    throw Failure(Code::kOutOfMemory, "the GPU does not have that much memory");
  }
  Lease charge = is_memory ? context_.tenant.account()->charge(command.at_least - before) : nullptr;
  const std::uint64_t value = driver.raise_limit(command.limit, command.at_least);
  if (charge && value > before) charges_.push_back(std::move(charge));
  return value;
}

void DeviceService::serve(const ipc::NoteRefusal& command, Bytes call) const {
  context_.tenant.refused_calls += command.count;
  context_.shared.refusals.add(ipc::as_text(call), command.count);
}

}  // namespace ctxbroker::broker
