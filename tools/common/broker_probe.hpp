#pragma once

#include <ctxbroker/session.hpp>

namespace ctxbroker::tools {

struct ProbedBroker {
  DeviceInfo device;
  MemoryInfo memory;  ///< Before any worker came.
  /// Names this broker by its GPU's whole UUID, so a worker that uses it loads no NVIDIA driver.
  SessionOptions options;
};

/// Starts the broker unless it runs, and describes it. A short-lived child does the connecting, so
/// the caller stays fit to fork workers, and a broker that cannot be used gives one error instead
/// of one for each worker. Throws as WorkerGroup::join() does.
[[nodiscard]] ProbedBroker probe_broker(const SessionOptions& options);

}  // namespace ctxbroker::tools
