#include "broker/base/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <sys/stat.h>

namespace ctxbroker::broker {
namespace {

const LogFile* current_file = nullptr;

}  // namespace

void log_line(Severity severity, const std::string& line) {
  static spdlog::logger logger("ctxbrokerd", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  const auto level = severity == Severity::kError     ? spdlog::level::err
                     : severity == Severity::kWarning ? spdlog::level::warn
                                                      : spdlog::level::info;
  if (current_file != nullptr) current_file->rotate_if_full();
  logger.log(level, spdlog::string_view_t(line));
}

void copy_to_log(const std::string& lines) {
  if (current_file != nullptr) current_file->rotate_if_full();
  std::fputs(lines.c_str(), stderr);
}

// spdlog's rotating sink would leave standard error, with a crash's last words, in an old file.
LogFile::LogFile(const ipc::Folder& folder, std::string name)
    : folder_(folder), name_(std::move(name)) {
  open();
  current_file = this;
}

LogFile::~LogFile() { current_file = nullptr; }

void LogFile::open() const {
  const ipc::Fd file = folder_.open(name_);
  if (dup2(file.get(), STDOUT_FILENO) < 0 || dup2(file.get(), STDERR_FILENO) < 0) {
    throw ipc::Failure::system("open the log");
  }
}

void LogFile::rotate_if_full() const {
  struct stat status {};
  if (fstat(STDERR_FILENO, &status) != 0 || status.st_size < kMaxBytes) return;
  for (int age = kOldFiles; age > 0; --age) {
    folder_.rename(age > 1 ? ipc::text(name_, '.', age - 1) : name_, ipc::text(name_, '.', age));
  }
  try {
    open();
  } catch (const ipc::Failure&) {
    std::ignore = ftruncate(STDERR_FILENO, 0);  // The folder is gone, or no descriptor is left.
  }
}

}  // namespace ctxbroker::broker
