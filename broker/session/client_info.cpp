#include "broker/session/client_info.hpp"

#include <utility>

#include "broker/base/log.hpp"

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
                .job = hello.job.id},
      work(worker.coordinator, control_writer, [this] { return describe_work(); }) {}

void ClientInfo::note_obstacle(const std::string& obstacle) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(obstacle_, obstacle) == obstacle || obstacle.empty()) return;
  log(Severity::kWarning, name(), " cannot go on until the end of ", obstacle);
  control_writer->tell_user(ipc::text(
      "waiting for ", obstacle, ", which has run for over ", DrainCoordinator::kLongWait.count(),
      " s: a shared context cannot load code or grow while a kernel runs. Let it finish, end its ",
      "process with `ctxbroker kill PID`, or give one of the two jobs a broker of its own with ",
      "`ctxbroker run --broker NAME`. If that kernel waits for this process, run the job with ",
      "CUDA_MODULE_LOADING=EAGER"));
}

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
  if (const std::lock_guard lock(mutex_); !obstacle_.empty()) {
    report.blocked = 1;
    report.waiting_for.set("the end of " + obstacle_);
  }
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
