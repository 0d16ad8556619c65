#pragma once

#include <optional>

#include "clientlib/core/event.hpp"
#include "clientlib/cuda/context/stream.hpp"

namespace ctxbroker::cuda {

class Event {
 public:
  /// With a `token`, it is shared between processes.
  Event(Context& owner, unsigned event_flags,
        const std::optional<ipc::Token>& shared = std::nullopt);

  // These pay no regard to capture or to the legacy stream.

  void record(core::Stream& stream);
  /// The stream may be of another GPU.
  void make_stream_wait(Stream& stream) const;

  Context& context;
  const unsigned flags;
  const std::optional<ipc::Token> token;
  core::Event core;

  /// Whether the latest record was in a capture. Then `in_capture`, guarded by graph_mutex(), says
  /// where.
  std::atomic<bool> captured = false;
  CapturePosition in_capture;
};
using EventRef = std::shared_ptr<Event>;

}  // namespace ctxbroker::cuda
