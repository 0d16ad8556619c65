#pragma once

namespace ctxbroker::cuda {

/// Whether cuInit has succeeded, in this process and not in a parent that forked it.
[[nodiscard]] bool started();
/// Whether cuInit had succeeded in a parent. Such a process must take no lock of the drop-in.
[[nodiscard]] bool forked_after_start();
/// For cuInit, once it has succeeded.
void note_started();

/// Whether the backend is the host driver, so that NVIDIA's is never loaded.
[[nodiscard]] bool on_host();

}  // namespace ctxbroker::cuda
