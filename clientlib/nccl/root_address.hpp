// NCCL_COMM_ID. With it, every rank makes the same id by itself, and may use it again and again. So
// that id holds only the address. For each communicator, rank 0 listens there, and gives the other
// ranks an ordinary new id.
#pragma once

#include <memory>
#include <optional>

#include "clientlib/nccl/origin.hpp"

namespace ctxbroker::nccl {

/// Nothing unless $NCCL_COMM_ID is set. Throws kInvalidValue if it is no address with a port.
[[nodiscard]] std::optional<core::UniqueId> id_from_environment();

/// Starts this rank's side of the exchange. Null unless id_from_environment() made the id. Throws
/// if the rank is out of range, or is rank 0 and cannot listen.
[[nodiscard]] std::shared_ptr<Origin> exchange_id(const Place& place);

}  // namespace ctxbroker::nccl
