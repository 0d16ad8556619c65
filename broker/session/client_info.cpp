#include "broker/session/client_info.hpp"

namespace ctxbroker::broker {

ClientInfo::ClientInfo(WorkerState& worker, std::uint64_t number, pid_t pid,
                       const ipc::Hello& hello, std::shared_ptr<ControlWriter> writer)
    : control_writer(std::move(writer)),
      terms(worker, hello.job),
      time_(worker.time),
      process_(ipc::text("pid ", pid, " (", ipc::printable(hello.names.name.get()), ')')),
      identity_{.session = number,
                .pid = pid,
                .priority = terms.priority(),
                .names = hello.names,
                .job = hello.job.id} {}

void ClientInfo::publish(ipc::Slot slot, std::uint64_t completed, std::uint64_t stalled) {
  control_writer->publish(slot, completed, stalled);
  activity.note_progress();
}

void ClientInfo::note_streams(bool running, bool parked) {
  activity.note_streams(running, parked);
  if (!running) kernels.note_idle();
}

ipc::ClientReport ClientInfo::report() const {
  ipc::ClientReport report = identity_;
  report.devices = activity.devices();
  report.running = activity.running();
  report.waiting_for.set(activity.waiting_for(control_writer->control().sleepers.load() != 0));
  report.device_bytes = terms.account()->bytes();
  report.pinned_bytes = activity.pinned_bytes;
  if (const Account* const job = terms.account()->tightest()) {
    report.limit_bytes = job->limit();
    report.limited_bytes = job->bytes();
  }
  report.launches = kernels.launches();
  report.refused_calls = activity.refused_calls;
  report.milliseconds = static_cast<std::uint64_t>(
      std::chrono::duration_cast<std::chrono::milliseconds>(time_.now() - start_).count());
  return report;
}

}  // namespace ctxbroker::broker
