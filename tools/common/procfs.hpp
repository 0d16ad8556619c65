// Facts about processes, from /proc.
#pragma once

#include <sys/types.h>

namespace ctxbroker::tools {

/// Whether this process maps the NVIDIA driver. One that does not can hold no CUDA context.
[[nodiscard]] bool driver_loaded();

/// False once the process has exited, whether or not its parent has noticed.
[[nodiscard]] bool running(pid_t pid);

}  // namespace ctxbroker::tools
