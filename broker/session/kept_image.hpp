// Code in the journal, so that a new worker needs no client to send it again.
#pragma once

#include "broker/session/worker_state.hpp"

namespace ctxbroker::broker {

/// The entry of an image, which all its users share.
[[nodiscard]] EntryRef keep_image(WorkerState& worker, const ipc::ImageKey& key,
                                  const PreparedImage& image);

/// Lets restore_image() find a kImage entry of the last worker, for as long as that lives.
void note_kept_image(WorkerState& worker, const EntryRef& entry);
/// Puts the image into the code cache, unless it is there. Throws kNotFound.
[[nodiscard]] CodeCache::Use restore_image(WorkerState& worker, const ipc::ImageKey& key,
                                           JitLog& log);

}  // namespace ctxbroker::broker
