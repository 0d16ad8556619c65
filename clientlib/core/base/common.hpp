// What every part of the client core uses. The core reports errors by throwing ipc::Failure.
#pragma once

#include "ipc/protocol.hpp"
#include "ipc/wake.hpp"

namespace ctxbroker::core {

using ipc::Address;
using ipc::Bytes;
using ipc::Clock;
using ipc::Code;
using ipc::Failure;

inline constexpr Clock::time_point kNoDeadline = Clock::time_point::max();

[[nodiscard]] inline Address address_of(const void* pointer) {
  return reinterpret_cast<Address>(pointer);
}

[[nodiscard]] inline std::byte* pointer_to(Address address) {
  return reinterpret_cast<std::byte*>(address);
}

/// `timeout` from now, for any value of it.
[[nodiscard]] inline Clock::time_point deadline_after(std::chrono::milliseconds timeout) {
  if (timeout > std::chrono::years(100)) return kNoDeadline;
  return Clock::now() + std::max(timeout, std::chrono::milliseconds(0));
}

}  // namespace ctxbroker::core
