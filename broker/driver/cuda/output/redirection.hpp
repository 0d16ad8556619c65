// Points a cubin's calls of __assertfail and vprintf at the broker's handlers.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "ipc/base/bytes.hpp"

namespace ctxbroker::broker::cuda {

/// The addresses of the code in kernels/output_handlers.cu.
struct OutputHandlers {
  std::uint64_t on_assert, on_print;
};

/// The kernels::OutputTag that a kernel takes after its own parameters.
struct TagParameter {
  std::uint32_t offset = 0;
  bool asserts = false, prints = false;
};
using TagParameters = std::map<std::string, TagParameter, std::less<>>;

struct RedirectedCubin {
  std::vector<std::byte> cubin;  ///< Followed by a NUL.
  TagParameters tags;            ///< Of every kernel that can reach a handler.
};

/// Nothing if `image` neither prints nor asserts, or is not a cubin that can be rewritten.
[[nodiscard]] std::optional<RedirectedCubin> redirect_output(ipc::Bytes image,
                                                             const OutputHandlers& handlers);

}  // namespace ctxbroker::broker::cuda
