// What the library's other faces need from the driver drop-in. All of it throws ipc::Failure.
#pragma once

#include <functional>
#include <memory>

#include "clientlib/core/stream.hpp"

struct CUstream_st;

namespace ctxbroker::cuda {

/// A device as the program numbers it, and the session that serves it.
struct Binding {
  int ordinal;
  core::SessionRef session;
};

/// The device of this thread's context. With no context, device 0, as the CUDA runtime would
/// choose.
[[nodiscard]] Binding current_device();
[[nodiscard]] Binding device_at(int ordinal);

/// Device memory that cuMemFree or free_memory() frees.
[[nodiscard]] core::Address allocate_memory(std::uint64_t size);
void free_memory(core::Address address);

/// Queues something on streams: one for each handle that was given, in the same order.
using StreamWork = std::function<void(std::span<const std::shared_ptr<core::Stream>>)>;

/// Runs `work` under CUDA's rules for these streams, default streams included. If they are
/// capturing, it becomes a node of the graph instead, and runs at each launch.
void submit(std::span<CUstream_st* const> streams, StreamWork work);

/// Says once on standard error that the call `name` is not supported.
void report_refusal(std::string_view name);

}  // namespace ctxbroker::cuda
