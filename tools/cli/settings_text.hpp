// What `ctxbroker env` prints.
#pragma once

#include <string>
#include <vector>

#include "tools/cli/settings.hpp"

namespace ctxbroker::cli {

/// Lines for a POSIX shell to evaluate. They are safe for any value.
[[nodiscard]] std::string as_shell(const std::vector<Variable>& variables);

/// Lines for a systemd EnvironmentFile.
[[nodiscard]] std::string as_systemd(const std::vector<Variable>& variables);

/// One object, from names to values. Throws std::runtime_error if a value is not UTF-8.
[[nodiscard]] std::string as_json(const std::vector<Variable>& variables);

}  // namespace ctxbroker::cli
