#pragma once

#include "broker/session/services/service.hpp"

namespace ctxbroker::broker {

/// Raises the CUlimits that all sessions share, and charges the memory that this takes to the job.
class ContextLimitService {
 public:
  explicit ContextLimitService(const SessionContext& context) : context_(context) {}

  Later<std::uint64_t> serve(const ipc::LimitRaise& command);

 private:
  SessionContext context_;
  std::vector<Lease> charges_;
};

}  // namespace ctxbroker::broker
