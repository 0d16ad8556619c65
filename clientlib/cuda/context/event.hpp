#pragma once

#include <optional>

#include "clientlib/core/event.hpp"
#include "clientlib/cuda/context/stream.hpp"

namespace ctxbroker::cuda {

/// Makes the stream's later work wait until `wait`, which waits for work of the session `awaited`,
/// has returned. For waits that no event in the stream's broker can express; it is slow.
void park_until(Stream& stream, const core::SessionRef& awaited, std::function<void()> wait);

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
