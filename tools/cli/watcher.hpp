// Reports the processes of a job that go around the drop-in, and clears up after the job.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "tools/cli/job.hpp"

namespace ctxbroker::cli {

/// A process that has a CUDA context maps this file. One that has only called cuInit does not.
inline constexpr std::string_view kContextFile = "/dev/nvidia-uvm";

/// Starts a process that writes one line on stderr for each process of `job`, brokers aside, that
/// maps `context_file`. It is no child of the caller and in no terminal's session, keeps no file of
/// the caller's but stderr, and exits when the caller does, whatever program that has become.
/// Before it exits it stops the brokers called `private_broker`, unless that is empty.
/// Throws std::runtime_error if it cannot start.
void start_watcher(const Job& job, const std::filesystem::path& drop_ins,
                   std::string_view context_file, const std::string& private_broker = "");

}  // namespace ctxbroker::cli
