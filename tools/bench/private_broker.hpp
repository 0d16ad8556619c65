#pragma once

#include <ctxbroker/session.hpp>

#include "tools/common/broker_probe.hpp"

namespace ctxbroker::bench {

/// A fresh broker for one benchmark, which so shares no context with other people's jobs.
class PrivateBroker {
 public:
  /// Starts it on the backend and GPU of `options`. Throws as tools::probe_broker() does.
  explicit PrivateBroker(SessionOptions options);
  PrivateBroker(const PrivateBroker&) = delete;
  PrivateBroker& operator=(const PrivateBroker&) = delete;
  /// Stops it, and waits a few seconds at most for it to go. If this process is killed instead, the
  /// broker leaves once it has been idle for a while.
  ~PrivateBroker();

  [[nodiscard]] const DeviceInfo& device() const { return broker_.device; }
  /// What workers connect with.
  [[nodiscard]] const SessionOptions& options() const { return broker_.options; }

 private:
  tools::ProbedBroker broker_;
};

}  // namespace ctxbroker::bench
