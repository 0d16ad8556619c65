// Telling NVIDIA's libcuda.so.1 from the drop-in, which has the same name.
#pragma once

#include <string_view>

namespace ctxbroker::ipc {

[[nodiscard]] bool is_drop_in_folder(std::string_view folder);

/// Opens the first library of this name that is not a drop-in. Returns null if there is none.
[[nodiscard]] void* open_nvidia_library(const char* name);

/// Whether a request for libcuda.so.1 gives this process the drop-in. If so, it is loaded on
/// return.
[[nodiscard]] bool load_drop_in_if_first();

/// Opens $CTXBROKER_LIBCUDA, or else the first libcuda.so.1 that is not the drop-in.
/// Returns the dlopen handle. Throws kNoDevice.
[[nodiscard]] void* open_nvidia_library();

}  // namespace ctxbroker::ipc
