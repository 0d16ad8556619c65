#pragma once

#include <memory>
#include <string>

#include "broker/session/client_activity.hpp"
#include "broker/session/client_terms.hpp"
#include "broker/session/control_writer.hpp"
#include "broker/session/running_kernels.hpp"
#include "ipc/admin.hpp"

namespace ctxbroker::broker {

/// Who a session's client is, and all else that threads other than the session's may know of that
/// session. The session's thread writes; any thread may call the const methods.
class ClientInfo : public StreamSequencer::Observer {
 public:
  /// Throws as ClientTerms does.
  ClientInfo(WorkerState& worker, std::uint64_t number, pid_t pid, const ipc::Hello& hello,
             std::shared_ptr<ControlWriter> writer);

  /// Such as "pid 4242 (python)".
  [[nodiscard]] const std::string& process() const { return process_; }
  /// Such as "session 7 of pid 4242 (python)".
  [[nodiscard]] std::string name() const {
    return ipc::text("session ", identity_.session, " of ", process_);
  }
  /// Such as "kernel saxpy of pid 4242 (python)".
  [[nodiscard]] std::string describe_work() const { return kernels.describe(process_); }
  [[nodiscard]] ipc::ClientReport report() const;
  /// Tells the client and the reports that this work, which does not end, keeps the session from
  /// using something new. Empty when it no longer does. Any thread may call this.
  void note_obstacle(const std::string& obstacle);

  void publish(ipc::Slot slot, std::uint64_t completed, std::uint64_t stalled) override;
  void note_streams(bool running, bool parked) override;

  const std::shared_ptr<ControlWriter> control_writer;
  const ClientTerms terms;
  ClientActivity activity;
  RunningKernels kernels;
  /// Whether the session has ever shared memory, an event, a queue or a communicator. If not,
  /// nobody else can see what its work does, or wait for that work.
  bool has_shared = false;

 private:
  const TimeSource& time_;
  const ipc::Clock::time_point start_ = time_.now();
  const std::string process_;
  const ipc::ClientReport identity_;  // Has the fields that never change.
  mutable std::mutex mutex_;
  std::string obstacle_;

 public:
  /// Last, as other threads reach the members above through it.
  WorkSource work;
};

}  // namespace ctxbroker::broker
