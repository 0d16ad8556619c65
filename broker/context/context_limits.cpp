#include "broker/context/context_limits.hpp"

namespace ctxbroker::broker {

std::uint64_t bytes_per_unit(std::uint32_t limit, const ipc::Device& device) {
  constexpr std::uint64_t kMostThreadsOfMultiprocessor = 2048;
  if (limit == kStackLimit) return kMostThreadsOfMultiprocessor * device.multiprocessors;
  return limit == kPrintLimit || limit == kHeapLimit ? 1 : 0;
}

ContextLimits::ContextLimits(Driver& driver, DeferredRelease& deferred_release)
    : driver_(driver), deferred_release_(deferred_release) {
  read_limits();
  for (Limit& limit : limits_) limit.initial = limit.value;
}

void ContextLimits::read_limits() {
  const std::lock_guard lock(mutex_);
  for (const std::uint32_t limit : {kStackLimit, kHeapLimit})
    limits_[limit].value = driver_.raise_context_limit(limit, 0);
}

Lease ContextLimits::need(std::uint32_t limit, std::uint64_t value) {
  const std::lock_guard lock(mutex_);
  return make_lease([this, limit, place = limits_.at(limit).needs.insert(value)] {
    std::unique_lock again(mutex_);
    limits_[limit].needs.erase(place);
    again.unlock();
    std::ignore = deferred_release_.adopt(make_lease([this, limit] { lower(limit); }));
  });
}

void ContextLimits::lower(std::uint32_t limit) noexcept try {
  const std::lock_guard lock(mutex_);
  Limit& state = limits_[limit];
  const std::uint64_t needed =
      std::max(state.initial, state.needs.empty() ? 0 : *state.needs.rbegin());
  if (needed >= driver_.raise_context_limit(limit, 0) || (limit == kHeapLimit && heap_used_))
    return;
  driver_.lower_context_limit(limit, needed);
  state.value = driver_.raise_context_limit(limit, 0);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the limit stays, and shows.
}

Lease ContextLimits::use_heap() {
  ++heap_users_;
  heap_used_ = true;
  return make_lease([this] { --heap_users_; });
}

bool ContextLimits::heap_is_abandoned() const { return heap_used_ && heap_users_ == 0; }

std::uint64_t ContextLimits::stack_bytes() const {
  const Limit& stack = limits_[kStackLimit];
  return (std::max(stack.value.load(), stack.initial) - stack.initial) *
         bytes_per_unit(kStackLimit, driver_.device());
}

std::uint64_t ContextLimits::heap_bytes() const {
  const Limit& heap = limits_[kHeapLimit];
  return heap_used_ || heap.value > heap.initial ? heap.value.load() : 0;
}

}  // namespace ctxbroker::broker
