#pragma once

#include "broker/session/services/service.hpp"

namespace ctxbroker::broker {

/// What a session needs of the CUlimits that all share. It charges the memory that a raise takes to
/// the job.
class ContextLimitService {
 public:
  explicit ContextLimitService(const SessionContext& context) : context_(context) {}

  Later<std::uint64_t> serve(const ipc::LimitRaise& command);

  /// Notes the stack that the kernel needs. Call it before asking whether the context has that.
  void need_stack_for(const DriverFunction& function);
  /// Whether the session's kernels could use a new heap, in place of one that others have left.
  [[nodiscard]] bool wants_new_heap() const { return context_.worker.limits.heap_is_abandoned(); }
  /// The session has a kernel that calls `malloc`.
  void use_heap();

 private:
  struct Need {
    std::uint64_t value = 0;
    Lease lease;
  };

  /// The limit as the session sees it.
  [[nodiscard]] std::uint64_t value_of(std::uint32_t limit);

  SessionContext context_;
  std::map<std::uint32_t, Need> needs_;
  std::map<std::uint32_t, Need> raises_;  // What the client has asked for, with the entry.
  std::vector<Lease> held_;
  bool uses_heap_ = false;
};

}  // namespace ctxbroker::broker
