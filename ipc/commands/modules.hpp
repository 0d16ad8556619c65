// Modules.
#pragma once

#include "ipc/commands/memory.hpp"

namespace ctxbroker::ipc {

/// Tail: the part of an image that starts at `offset`. Offset 0 starts a new image.
struct ImagePart {
  std::uint64_t offset;
};
/// Loads the image that was just sent.
struct ModuleLoad {
  Id module;
  using Reply = Done;
};
/// Takes effect when all the work queued so far has finished.
struct ModuleUnload {
  Id module;
};
struct Parameter {
  std::uint16_t offset, size;
};
[[nodiscard]] inline std::size_t packed_size(std::span<const Parameter> parameters) {
  return parameters.empty() ? 0 : parameters.back().offset + std::size_t{parameters.back().size};
}
struct FunctionLimits {
  std::uint32_t max_block_threads, static_shared_bytes;
};
/// Tail: the name. The reply's tail: a Parameter for each.
struct FunctionGet {
  Id module, function;
  using Reply = FunctionLimits;
};
/// Tail: the name.
struct GlobalGet {
  Id module;
  using Reply = Placement;
};

#define CTXBROKER_MODULES_COMMANDS(ROW) \
  ROW(ImagePart) ROW(ModuleLoad) ROW(ModuleUnload) ROW(FunctionGet) ROW(GlobalGet)

}  // namespace ctxbroker::ipc
