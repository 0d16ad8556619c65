// The broker's log, on standard error. Pass users' text through ipc::printable() first.
#pragma once

#include <string>

#include "ipc/base/failure.hpp"
#include "ipc/folder.hpp"

namespace ctxbroker::broker {

enum class Severity { kInfo, kWarning, kError };

void log_line(Severity severity, const std::string& line);

template <class... Parts>
void log(Severity severity, const Parts&... parts) {
  log_line(severity, ipc::text(parts...));
}

/// Writes whole lines as they are.
void copy_to_log(const std::string& lines);

/// While this lives, standard output and error go to a file that is rotated. Only for a process
/// with one thread.
class LogFile {
 public:
  static constexpr long kMaxBytes = 4 << 20;
  static constexpr int kOldFiles = 2;

  LogFile(const ipc::Folder& folder, std::string name);
  LogFile(const LogFile&) = delete;
  ~LogFile();

  /// Opens the log file again by its name, and creates the file if need be.
  void open() const;
  void rotate_if_full() const;

 private:
  const ipc::Folder& folder_;
  std::string name_;
};

}  // namespace ctxbroker::broker
