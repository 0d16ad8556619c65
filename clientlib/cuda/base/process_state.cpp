#include "clientlib/cuda/base/process_state.hpp"

#include <pthread.h>

#include <atomic>

#include "clientlib/core/connection/dial.hpp"

namespace ctxbroker::cuda {
namespace {

enum class Phase { kFresh, kStarted, kForked };
std::atomic<Phase> phase = Phase::kFresh;

}  // namespace

bool started() { return phase.load(std::memory_order_acquire) == Phase::kStarted; }

bool forked_after_start() { return phase == Phase::kForked; }

void note_started() {
  pthread_atfork(nullptr, nullptr, [] { phase = Phase::kForked; });
  phase = Phase::kStarted;
}

bool on_host() {
  static const bool host = core::default_backend() == ipc::Backend::kHost;
  return host;
}

}  // namespace ctxbroker::cuda
