#pragma once

#include <functional>
#include <memory>
#include <span>

#include "clientlib/core/stream.hpp"

namespace ctxbroker::cuda {

/// Queues something on streams: one for each handle that was given, in the same order.
using StreamWork = std::function<void(std::span<const std::shared_ptr<core::Stream>>)>;

}  // namespace ctxbroker::cuda
