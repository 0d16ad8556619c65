#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "broker/base/supervisor_link.hpp"

namespace ctxbroker::broker {

/// The supervisor's child: this same program, run with --worker. Its output goes to the log.
class WorkerProcess {
 public:
  /// None of these may destroy the WorkerProcess.
  struct Callbacks {
    std::function<void(SupervisorMessage)> on_message;
    /// Comes once, as early as it is known, with such words as "was killed (Segmentation fault)".
    std::function<void(const std::string& how)> on_death;
    /// Comes after that, once the process has let go of the GPU.
    Loop::Callback on_gone;
  };

  WorkerProcess(Loop& loop, const std::vector<std::string>& arguments, Callbacks callbacks);
  WorkerProcess(const WorkerProcess&) = delete;
  ~WorkerProcess() { kill(); }

  /// 0 once it is gone.
  [[nodiscard]] pid_t pid() const { return pid_; }
  void send(SupervisorMessage message) { link_->send(std::move(message)); }
  void kill() const;

  /// The first line of its output so far that tells of a failed assertion, or nothing.
  [[nodiscard]] const std::string& assertion();

 private:
  void read_output();
  void reap();
  void note_death(const std::string& how);

  Callbacks callbacks_;
  pid_t pid_ = 0;
  bool dead_ = false;
  ipc::Fd output_;
  std::string unfinished_line_;
  std::string assertion_;
  std::unique_ptr<SupervisorLink> link_;
  Loop::Handle reading_, reaping_, dying_;
};

}  // namespace ctxbroker::broker
