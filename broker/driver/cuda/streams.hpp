#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "broker/driver/cuda/api.hpp"
#include "broker/driver/driver.hpp"

namespace ctxbroker::broker::cuda {

/// Makes streams, and holds what they share: spare events and the broker's own kernels.
/// Thread-safe. It must outlive its streams and their events.
class Streams {
 public:
  /// Loads the kernels now, because a later load would wait for every client's work.
  explicit Streams(unsigned multiprocessors);

  [[nodiscard]] std::unique_ptr<DriverStream> create(int priority);
  [[nodiscard]] bool idle() const;

  /// For libraries that issue work themselves. `stream` must come from create().
  [[nodiscard]] static CUstream native_handle(DriverStream& stream);

 private:
  class Event;
  class Stream;

  unsigned multiprocessors_;
  std::unique_ptr<DriverModule> module_;
  std::map<std::string, CUfunction> kernels_;

  mutable std::mutex live_mutex_;
  std::set<CUstream> live_;
  std::uint64_t next_serial_ = 0;

  std::mutex spare_mutex_;
  std::array<std::vector<CUevent>, 2> spare_events_;  // Without and with timing.
};

}  // namespace ctxbroker::broker::cuda
