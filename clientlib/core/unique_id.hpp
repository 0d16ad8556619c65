// The id that brings the ranks of a communicator together. It is only data: its maker keeps no
// socket and no thread, and may fork or exit.
#pragma once

#include <array>

#include "clientlib/core/base/common.hpp"

namespace ctxbroker::core {

/// As large as an ncclUniqueId.
using UniqueId = std::array<std::byte, 128>;

struct IdContents {
  ipc::Token secret;
  /// The first broker that can listen here does so, and the others call it. It may be empty.
  ipc::Endpoint rendezvous;
};

/// A new secret, with a free port on the interface that $NCCL_SOCKET_IFNAME picks. With no such
/// interface, the id still serves ranks that share a broker.
[[nodiscard]] UniqueId generate_unique_id();
/// Likewise, with a free port at this address of this machine.
[[nodiscard]] UniqueId generate_unique_id(const ipc::Endpoint& address);

[[nodiscard]] UniqueId pack_id(const IdContents& contents);
/// Throws kInvalidValue unless pack_id() made it.
[[nodiscard]] IdContents unpack_id(const UniqueId& id);

}  // namespace ctxbroker::core
