#pragma once

#include <mutex>
#include <shared_mutex>

#include "broker/driver/cuda/api.hpp"
#include "broker/driver/cuda/output/redirection.hpp"
#include "broker/driver/driver.hpp"
#include "kernels/output_records.hpp"

namespace ctxbroker::broker::cuda {

/// A shape in the driver's terms.
struct LaunchConfig {
  explicit LaunchConfig(const ipc::LaunchShape& shape, CUstream stream = nullptr);
  LaunchConfig(const LaunchConfig&) = delete;

  std::array<CUlaunchAttribute, 6> attributes;
  CUlaunchConfig config;
};

/// Many functions may stand for one CUfunction, each with settings of its own. Each puts its
/// settings on the CUfunction for as long as the driver looks at them.
class Function : public DriverFunction {
 public:
  /// `tag` is the parameter that redirect_output() has added, if it has.
  Function(CUfunction handle, std::optional<TagParameter> tag);

  [[nodiscard]] std::unique_ptr<DriverFunction> copy() const override;
  void set(std::uint32_t attribute, std::int32_t value) override;
  std::uint64_t occupancy(const ipc::Occupancy& question) override;
  void check_launch(const ipc::LaunchShape& shape, bool grow) override;

  /// Keeps the CUfunction's settings as they are.
  struct Hold {
    std::shared_lock<std::shared_mutex> shared;
    std::unique_lock<std::shared_mutex> alone;
  };
  /// Makes the CUfunction fit for a launch of this shape, or for a graph's node.
  [[nodiscard]] Hold prepare(const ipc::LaunchShape& shape);
  /// Keeps every CUfunction fit for the nodes that have been prepared, for an instantiation.
  [[nodiscard]] static std::shared_lock<std::shared_mutex> keep_all_prepared();
  /// `shape`, with the size of clusters that set() has required, unless it gives one.
  [[nodiscard]] ipc::LaunchShape with_required_clusters(ipc::LaunchShape shape) const;

  [[nodiscard]] CUfunction handle() const { return kernel_->handle; }
  /// The address of each parameter of one launch or node, the hidden one too. Valid until the next
  /// call.
  [[nodiscard]] void** point_into(Bytes packed);

 private:
  /// The attributes, and then the cache configuration.
  using Settings = std::array<std::int32_t, ipc::kFunctionAttributes + 1>;

  struct Kernel {
    void apply(const Settings& settings);

    CUfunction handle;
    Settings initial;
    std::shared_mutex mutex;  // Guards `applied`, and the driver's copy of it.
    Settings applied;
  };

  void read_attribute(std::uint32_t attribute);
  [[nodiscard]] Settings own_settings() const;
  /// The settings to launch under. They forbid nothing that the applied ones allow.
  [[nodiscard]] Settings launch_settings(std::uint32_t shared_bytes) const;
  /// Calls `ask` under exactly these settings, and then puts the earlier ones back.
  template <class Ask>
  void under(const Settings& settings, const Ask& ask);

  std::shared_ptr<Kernel> kernel_;
  std::int32_t cache_config_ = CU_FUNC_CACHE_PREFER_NONE;
  std::optional<TagParameter> tag_parameter_;
  kernels::OutputTag tag_{};
  std::vector<void*> pointers_;
};

}  // namespace ctxbroker::broker::cuda
