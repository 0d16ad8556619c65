#include "broker/session/services/context_limits.hpp"

namespace ctxbroker::broker {
namespace {

/// The device memory that a CUlimit takes for each 1 of its value.
std::uint64_t bytes_per_unit(std::uint32_t limit, const ipc::Device& device) {
  constexpr std::uint64_t kMostThreadsOfMultiprocessor = 2048;
  if (limit == kStackLimit) return kMostThreadsOfMultiprocessor * device.multiprocessors;
  return limit == kPrintLimit || limit == kHeapLimit ? 1 : 0;
}

}  // namespace

Later<std::uint64_t> ContextLimitService::serve(const ipc::LimitRaise& command) {
  Driver& driver = context_.worker.driver;
  const std::uint64_t before = driver.raise_context_limit(command.limit, 0);
  if (command.at_least <= before) return {nullptr, [before] { return before; }};
  const std::uint64_t unit = bytes_per_unit(command.limit, driver.device());
  if (unit != 0 && command.at_least > driver.device().memory_bytes) {
    throw Failure(Code::kOutOfMemory, "the GPU does not have that much memory");
  }
  // Only a job with a limit is charged, as the size of the stacks is an estimate.
  Account& account = *context_.client.terms.account();
  Lease charge =
      account.tightest() != nullptr ? account.charge((command.at_least - before) * unit) : nullptr;
  return {[&driver, &coordinator = context_.worker.coordinator, command](const DrainTerms& terms) {
            const auto raise = [&](std::uint64_t to) {
              return driver.raise_context_limit(command.limit, to);
            };
            coordinator.run_when_drained(
                terms, [&] { raise(command.at_least); },
                [&] { return raise(0) < command.at_least; });
          },
          [=, this, &driver] {
            const std::uint64_t value = driver.raise_context_limit(command.limit, 0);
            if (charge && unit != 0 && value > before) charges_.push_back(charge);
            return value;
          }};
}

}  // namespace ctxbroker::broker
