#include "clientlib/core/connection/broker_environment.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "ipc/base/failure.hpp"
#include "ipc/nvidia/driver_library.hpp"

namespace ctxbroker::core {
namespace {

/// The starts of the entries that are dropped. Whole families go, so that their later members do.
constexpr auto kDropped = std::to_array<std::string_view>(
    {"CTXBROKER_DIR=", "NOTIFY_SOCKET=", "LD_AUDIT=",
     // NVIDIA's driver, with its compiler and its debugger.
     "CUDA_", "_CUDA_", "__CUDA_", "CUDBG_", "NVIDIA_TF32_OVERRIDE=",
     // Profilers and checkers.
     "COMPUTE_PROFILE", "CUPTI_", "INJECTION_", "NSIGHT_", "NSYS_", "NVBIT_",
     "NVIDIA_PROCESS_INJECTION_", "NVLOG_", "NVTX_", "NV_COMPUTE_PROFILER_", "NV_NSIGHT_",
     "NV_SANITIZER_", "NV_TPS_", "QUADD_"});

/// These describe the machine: where its toolkit, its cache of compiled code and its MPS server
/// are.
constexpr auto kKept = std::to_array<std::string_view>(
    {"CUDA_HOME=", "CUDA_PATH=", "CUDA_CACHE_PATH=", "CUDA_CACHE_MAXSIZE=",
     "CUDA_MPS_PIPE_DIRECTORY=", "CUDA_MPS_LOG_DIRECTORY="});

/// In the names of the libraries that Nsight Systems, Nsight Compute and their kin preload.
constexpr auto kProfilerWords =
    std::to_array<std::string_view>({"injection", "cupti", "nvbit", "nvperf", "sanitizer-"});

bool is_inherited(std::string_view entry) {
  const auto starts = [&](std::string_view start) { return entry.starts_with(start); };
  return std::ranges::none_of(kDropped, starts) || std::ranges::any_of(kKept, starts);
}

bool is_profiler(std::string name) {
  for (char& letter : name)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return std::ranges::any_of(
      kProfilerWords, [&](std::string_view word) { return name.find(word) != std::string::npos; });
}

/// A NAME=LIST entry without the items for which `unwanted` is true.
template <class Unwanted>
std::string filter_list(std::string_view entry, const char* separators, const Unwanted& unwanted) {
  std::string kept(entry.substr(0, entry.find('=') + 1));
  for (entry.remove_prefix(kept.size()); !entry.empty();) {
    const std::filesystem::path item = entry.substr(0, entry.find_first_of(separators));
    entry.remove_prefix(std::min(entry.size(), item.native().size() + 1));
    if (!unwanted(item)) kept += ipc::text(kept.ends_with('=') ? "" : ":", item.native());
  }
  return kept;
}

}  // namespace

std::vector<std::string> broker_environment(const ipc::Folder& folder,
                                            const std::filesystem::path& drop_ins) {
  const auto is_our_folder = [](const std::filesystem::path& item) {
    return ipc::is_drop_in_folder(item.native());
  };
  const auto is_for_this_job = [&](const std::filesystem::path& library) {
    // A bare name is ours if our folder has it.
    return is_our_folder(library.parent_path()) ||
           access((drop_ins / library.filename()).c_str(), F_OK) == 0 ||
           is_profiler(library.filename());
  };
  std::vector<std::string> entries{"CTXBROKER_DIR=" + folder.path()};
  for (char** next = environ; next != nullptr && *next != nullptr; ++next) {
    const std::string_view entry = *next;
    if (entry.starts_with("LD_PRELOAD=")) {
      entries.push_back(filter_list(entry, ": ", is_for_this_job));
    } else if (entry.starts_with("LD_LIBRARY_PATH=")) {
      entries.push_back(filter_list(entry, ":", is_our_folder));
    } else if (is_inherited(entry)) {
      entries.emplace_back(entry);
    }
  }
  return entries;
}

}  // namespace ctxbroker::core
