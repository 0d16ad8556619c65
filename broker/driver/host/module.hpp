// Host builds of kernels: shared objects with the symbols of CTXBROKER_HOST_KERNEL.
#pragma once

#include <memory>

#include "broker/driver/driver.hpp"
#include "broker/driver/host/hardware_queues.hpp"
#include "broker/driver/host/output.hpp"

namespace ctxbroker::broker::host {

class Function : public DriverFunction {
 public:
  /// Runs a whole grid. `sizes` has the grid's three dimensions, then the block's.
  using Entry = void (*)(const unsigned* sizes, const std::byte* parameters);

  Function();
  [[nodiscard]] std::unique_ptr<DriverFunction> copy() const override;
  void set(std::uint32_t attribute, std::int32_t value) override;
  std::uint64_t occupancy(const ipc::Occupancy& question) override;
  void check_launch(const ipc::LaunchShape& shape, bool grow) override;

  Entry entry = nullptr;
  FindIndices find_indices = nullptr;  ///< Null for a build that lacks it.
};

/// Each load has variables of its own. The calls that stall a GPU stall `queues`.
[[nodiscard]] std::unique_ptr<DriverModule> load_module(const ModuleSource& source, Queues& queues);

}  // namespace ctxbroker::broker::host
