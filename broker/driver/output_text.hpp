// The wording of what both drivers put in a KernelOutput.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "ipc/base/failure.hpp"

namespace ctxbroker::broker {

inline constexpr std::string_view kDroppedPrintsLine =
    "ctxbroker: kernels printed more than the buffer holds, and some text is lost; print less "
    "between synchronizations\n";

/// Ends `text` with kDroppedPrintsLine, on a line of its own.
inline void note_dropped_prints(std::string& text) {
  if (!text.empty() && text.back() != '\n') text += '\n';
  text += kDroppedPrintsLine;
}

/// A block's or a thread's three indices, or question marks for null.
[[nodiscard]] inline std::string format_indices(const std::uint32_t* index) {
  return index == nullptr ? "[?,?,?]" : ipc::text('[', index[0], ',', index[1], ',', index[2], ']');
}

struct AssertReport {
  /// As NVIDIA's driver words it.
  [[nodiscard]] std::string format() const {
    return ipc::text(file, ':', line, ": ", function, ": block: ", format_indices(block),
                     ", thread: ", format_indices(thread), " Assertion `", text, "` failed.\n");
  }

  std::string_view text, file, function;
  std::uint32_t line;
  const std::uint32_t *block, *thread;
};

}  // namespace ctxbroker::broker
