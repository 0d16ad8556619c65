#pragma once

#include <optional>

#include "clientlib/core/base/common.hpp"
#include "ipc/folder.hpp"

namespace ctxbroker::core {

/// Starts the broker in the background, and waits until it is ready. Returns why it is not.
[[nodiscard]] std::optional<Failure> start_broker(const ipc::Folder& folder,
                                                  const ipc::BrokerId& id);

}  // namespace ctxbroker::core
