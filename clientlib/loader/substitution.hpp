// Chooses what a program gets when it asks for one of NVIDIA's libraries.
#pragma once

#include <link.h>

#include <optional>
#include <string>
#include <string_view>

namespace ctxbroker::loader {

/// The path to load when `requester` asks for `request`, which is a file name or a path. Nothing
/// if the request stands as it is. The caller must hold the dynamic loader's lock.
///
/// | request             | result                                                       |
/// | NCCL                | the drop-in, wherever the request would have led             |
/// | the driver, or NVML | the drop-in, only if the request leads there anyway          |
/// | a video codec       | a library that refuses every call, if the codec is installed |
///
/// A drop-in comes with a refusing function for each one that only NVIDIA's library has.
[[nodiscard]] std::optional<std::string> substitute(link_map& requester, std::string_view request);

}  // namespace ctxbroker::loader
