// Telling NVIDIA's libcuda.so.1 from the drop-in, which has the same name.
#pragma once

#include <string_view>

namespace ctxbroker::ipc {

[[nodiscard]] inline bool is_drop_in_folder(std::string_view folder) {
  while (folder.ends_with('/')) folder.remove_suffix(1);
  return folder.ends_with("/ctxbroker") || folder.ends_with("/ctxbroker/devices");
}

/// Whether a loaded library with this path is one that the audit library made in memory.
[[nodiscard]] inline bool is_generated_library(std::string_view path) {
  return path.starts_with("/proc/") && path.substr(0, path.rfind('/')).ends_with("/fd");
}

/// Opens the first library of this name that is not a drop-in. Returns null if there is none.
[[nodiscard]] void* open_nvidia_library(const char* name);

/// Whether a request for libcuda.so.1 gives this process the drop-in. If so, it is loaded on
/// return.
[[nodiscard]] bool load_drop_in_if_first();

/// Opens $CTXBROKER_LIBCUDA, or else the first libcuda.so.1 that is not the drop-in.
/// Returns the dlopen handle. Throws kNoDevice.
[[nodiscard]] void* open_nvidia_library();

}  // namespace ctxbroker::ipc
