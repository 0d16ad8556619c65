#pragma once

#include <functional>

#include "clientlib/core/channel.hpp"
#include "ipc/address_space.hpp"

namespace ctxbroker::core {

/// Reserves `size` bytes of addresses here and, through `offer`, in the broker. Tries others while
/// `offer` throws kAddressTaken. Throws kOutOfMemory if none are left.
[[nodiscard]] ipc::AddressReservation agree_on_addresses(Channel& channel, std::uint64_t size,
                                                         const std::function<void(Address)>& offer,
                                                         std::uint64_t alignment = ipc::kPageBytes);

}  // namespace ctxbroker::core
