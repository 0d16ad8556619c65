// The checks of `ctxbroker doctor`.
#pragma once

#include <ctxbroker/session.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace ctxbroker::cli {

struct Finding {
  enum class Level {
    kOk,
    kWarning,  ///< Some jobs will fail.
    kError,    ///< Any job may.
  };

  std::string check;  ///< A name that scripts rely on.
  Level level = Level::kOk;
  std::string found;  ///< Any bytes.
  std::string cure;   ///< Empty if all is well.
};

/// "ok", "warning" or "error".
[[nodiscard]] std::string_view name_of(Finding::Level level);

/// At least one finding for each check. Starts no broker, and makes no CUDA context.
[[nodiscard]] std::vector<Finding> examine(Backend backend);

}  // namespace ctxbroker::cli
