#include "broker/session/services/context_limits.hpp"

namespace ctxbroker::broker {

std::uint64_t ContextLimitService::value_of(std::uint32_t limit) {
  WorkerState& worker = context_.worker;
  // Not the context's value, which falls when a neighbour ends.
  if (ContextLimits::follows_need(limit))
    return std::max(worker.limits.initial(limit), needs_[limit].value);
  return worker.driver.raise_context_limit(limit, 0);
}

Later<std::uint64_t> ContextLimitService::serve(const ipc::LimitRaise& command) {
  WorkerState& worker = context_.worker;
  const auto [at_least, limit] = command;
  // A kernel's own need does not count here. It may have failed to grow the stack, and it is not
  // restored once its module is gone.
  const std::uint64_t asked = ContextLimits::follows_need(limit)
                                  ? std::max(worker.limits.initial(limit), raises_[limit].value)
                                  : value_of(limit);
  if (at_least <= asked) return {nullptr, [own = value_of(limit)] { return own; }};
  const std::uint64_t unit = bytes_per_unit(limit, worker.driver.device());
  if (unit != 0 && at_least > worker.driver.device().memory_bytes) {
    throw Failure(Code::kOutOfMemory, "the GPU does not have that much memory");
  }
  const Lease need =
      ContextLimits::follows_need(limit) ? worker.limits.need(limit, at_least) : nullptr;
  const std::uint64_t before = worker.driver.raise_context_limit(limit, 0);
  // Only a job with a limit is charged, as the size of the stacks is an estimate.
  Account& account = *context_.client.terms.account();
  const Lease charge = account.tightest() != nullptr && at_least > before
                           ? account.charge((at_least - before) * unit)
                           : nullptr;
  const bool renew = limit == kHeapLimit && at_least > before && wants_new_heap();
  return {[&worker, command, renew](const DrainTerms& terms) {
            if (renew) worker.renew_context(terms.stop);
            const auto raise = [&](std::uint64_t to) {
              return worker.driver.raise_context_limit(command.limit, to);
            };
            worker.coordinator.run_when_drained(
                terms, [&] { raise(command.at_least); },
                [&] { return raise(0) < command.at_least; });
          },
          [this, command, need, charge] {
            context_.worker.limits.read_limits();
            if (charge) held_.push_back(charge);
            if (need && command.at_least > needs_[command.limit].value)
              needs_[command.limit] = {command.at_least, need};
            raises_[command.limit] = {command.at_least, context_.journal.keep()};
            return value_of(command.limit);
          }};
}

void ContextLimitService::need_stack_for(const DriverFunction& function) {
  const auto bytes = static_cast<std::uint64_t>(function.attributes[ipc::kLocalBytes]);
  if (bytes > value_of(kStackLimit))
    needs_[kStackLimit] = {bytes, context_.worker.limits.need(kStackLimit, bytes)};
}

void ContextLimitService::use_heap() {
  if (std::exchange(uses_heap_, true)) return;
  held_.push_back(context_.worker.limits.use_heap());
  held_.push_back(context_.journal.note_obstacle("its kernels use the device's malloc"));
}

}  // namespace ctxbroker::broker
