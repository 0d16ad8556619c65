#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

namespace ctxbroker::cli {

/// Holds the id of the innermost `ctxbroker run` around a process.
inline constexpr const char* kJobVariable = "CTXBROKER_JOB";

/// The processes of one `ctxbroker run`: the command and its descendants. Those whose parent has
/// exited are known by kJobVariable, and those that dropped the variable by their parent.
class Job {
 public:
  /// The job whose command this process is about to become.
  Job();

  /// The value for kJobVariable.
  [[nodiscard]] const std::string& id() const { return id_; }
  [[nodiscard]] pid_t command() const { return command_; }

  /// The job's processes now. Reads up only on the processes that are new since the last call.
  [[nodiscard]] std::vector<pid_t> members();

 private:
  [[nodiscard]] bool is_member(pid_t pid);

  pid_t command_;
  std::uint64_t start_;
  std::string id_;
  std::unordered_map<pid_t, bool> verdicts_;
};

}  // namespace ctxbroker::cli
