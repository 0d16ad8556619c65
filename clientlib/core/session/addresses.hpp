#pragma once

#include <functional>

#include "clientlib/core/connection/channel.hpp"
#include "ipc/memory/address_space.hpp"

namespace ctxbroker::core {

/// Reserves `size` bytes of addresses here and, through `reserve_in_broker`, in the broker. Tries
/// others while `reserve_in_broker` throws kAddressTaken. Throws kOutOfMemory if none are left.
[[nodiscard]] ipc::AddressReservation agree_on_addresses(
    Channel& channel, std::uint64_t size, const std::function<void(Address)>& reserve_in_broker,
    std::uint64_t alignment = ipc::kPageBytes);

}  // namespace ctxbroker::core
