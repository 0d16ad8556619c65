#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "broker/driver/cuda/context.hpp"
#include "broker/driver/cuda/pinned_ranges.hpp"
#include "broker/driver/cuda/progress_words.hpp"

namespace ctxbroker::broker::cuda {

/// Makes streams, and holds what they share: spare events, progress words and the broker's own
/// kernels. Thread-safe. It must outlive its streams and their events.
class Streams {
 public:
  /// Loads the kernels now, because a later load would stall.
  Streams(unsigned multiprocessors, const PinnedRanges& pinned);

  [[nodiscard]] std::unique_ptr<DriverStream> create(std::shared_ptr<Context> context,
                                                     int priority);
  /// As Driver::grow_pools().
  void grow_pools(PoolUse more) const noexcept;

  /// The kernel that does this copy, if both its ends are on the host. The driver would keep the
  /// calling thread until the stream had come that far, also in the launch of a graph.
  [[nodiscard]] std::optional<kernels::GpuLaunch> plan_within_host(const ipc::Box& box) const;
  /// As DriverStream::own_kernel().
  [[nodiscard]] std::unique_ptr<DriverFunction> own_kernel(const std::string& name) const;

  /// For libraries that issue work themselves. `stream` must come from create().
  [[nodiscard]] static CUstream native_handle(DriverStream& stream);
  [[nodiscard]] static CUevent native_handle(const DriverEvent& event);

 private:
  class Event;
  class Stream;

  [[nodiscard]] CUfunction kernel(const std::string& name) const;

  unsigned multiprocessors_;
  const PinnedRanges& pinned_;
  ModuleSource source_;
  std::unique_ptr<DriverModule> module_;
  std::map<std::string, std::unique_ptr<DriverFunction>> kernels_;

  ProgressWords progress_words_;
  std::atomic<std::uint64_t> next_serial_ = 0;

  std::mutex spare_mutex_;
  std::array<std::vector<CUevent>, 2> spare_events_;  // Without and with timing.
};

}  // namespace ctxbroker::broker::cuda
