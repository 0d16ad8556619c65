#include "clientlib/core/session/fault_reports.hpp"

#include <utility>

namespace ctxbroker::core {

FaultReports::Thread FaultReports::this_thread() {
  static std::atomic<Thread> last = 0;
  thread_local const Thread own = ++last;
  return own;
}

void FaultReports::report(std::uint64_t before) {
  if (Channel::Quiet::applies()) return;
  const Channel::Lock lock = channel_.lock();
  const ipc::Control& control = channel_.control();
  std::erase_if(unfinished_, [&](const auto& work) {
    // In this order, as dropped work counts as completed too.
    return work.second <= control.streams[work.first.second].completed && !faulted_since(reported_);
  });
  const std::uint64_t faults = control.faults;
  if (faults == before && !untold_.contains(this_thread())) return;
  const Failure fault(control.fault_code, control.fault_text.get());
  if (reported_.exchange(faults) != faults) {
    for (const auto& [work, position] : std::exchange(unfinished_, {})) untold_.insert(work.first);
    channel_.push(lock, ipc::Resume{faults});
  }
  untold_.erase(this_thread());
  throw Failure(fault);
}

}  // namespace ctxbroker::core
