#pragma once

#include "broker/driver/cuda/api.hpp"
#include "broker/driver/driver.hpp"

namespace ctxbroker::broker::cuda {

/// A shape in the driver's terms.
struct LaunchConfig {
  explicit LaunchConfig(const ipc::LaunchShape& shape, CUstream stream = nullptr);
  LaunchConfig(const LaunchConfig&) = delete;

  std::array<CUlaunchAttribute, 6> attributes;
  CUlaunchConfig config;
};

class Function : public DriverFunction {
 public:
  explicit Function(CUfunction handle);

  void set(std::uint32_t attribute, std::int32_t value) override;
  std::uint64_t occupancy(const ipc::Occupancy& question) override;
  void check_launch(const ipc::LaunchShape& shape) override;

  [[nodiscard]] CUfunction handle() const { return handle_; }
  /// The handle, ready for a launch of this shape.
  [[nodiscard]] CUfunction prepare(const ipc::LaunchShape& shape);
  /// The address of each parameter. Valid until the next call.
  [[nodiscard]] void** point_into(Bytes packed);

 private:
  void read_attribute(std::uint32_t attribute);
  void allow_shared_bytes(std::int64_t bytes);

  CUfunction handle_;
  std::int64_t allowed_shared_bytes_;  // What the driver has. Launches may have raised it.
  std::vector<void*> pointers_;
};

}  // namespace ctxbroker::broker::cuda
