#pragma once

#include "broker/image/image_facts.hpp"

namespace ctxbroker::broker {

/// A client's code, unpacked and compiled as far as the broker understands it.
struct PreparedImage {
  ModuleSource source;              ///< One cubin, or else what the client sent.
  std::optional<ImageFacts> facts;  ///< Nothing if the source is not understood.
  JitLog log;                       ///< Of the compilation, if there was one.

  /// Whether one copy on the GPU can serve every session.
  [[nodiscard]] bool shareable() const { return facts && facts->variable.empty(); }
  [[nodiscard]] std::size_t bytes() const;
};

/// `blob` holds an image, then any that were prelinked with it. This may take long, but it stalls
/// nobody. What it cannot make sense of, it leaves for the driver to judge.
[[nodiscard]] PreparedImage prepare_image(Driver& driver, Bytes blob,
                                          std::vector<ipc::JitOption> options);

}  // namespace ctxbroker::broker
