#pragma once

#include <array>
#include <cstdint>

namespace ctxbroker::ipc {

/// 128 random bits that name something shared between sessions. Knowing them is the permission.
using Token = std::array<std::uint64_t, 2>;

[[nodiscard]] Token random_token();

}  // namespace ctxbroker::ipc
