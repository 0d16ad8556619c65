#include "ipc/admin.hpp"

#include "ipc/segment.hpp"

namespace ctxbroker::ipc {

Roll read_roll(const Answer& answer, const Fd& memory) {
  if (answer.census_bytes == 0) return {};
  const Segment segment(memory, answer.census_bytes);
  Bytes bytes(static_cast<const std::byte*>(segment.data()), answer.census_bytes);
  Roll roll{take<Census>(bytes)};
  roll.clients = take_many<ClientReport>(bytes);
  return roll;
}

}  // namespace ctxbroker::ipc
