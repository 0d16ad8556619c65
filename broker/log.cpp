#include "broker/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

namespace ctxbroker::broker {

void log_line(Severity severity, const std::string& line) {
  static spdlog::logger logger("ctxbrokerd", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  const auto level = severity == Severity::kError     ? spdlog::level::err
                     : severity == Severity::kWarning ? spdlog::level::warn
                                                      : spdlog::level::info;
  logger.log(level, spdlog::string_view_t(line));
}

}  // namespace ctxbroker::broker
