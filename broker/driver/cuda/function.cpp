#include "broker/driver/cuda/function.hpp"

#include <cstring>

#include "broker/driver/cuda/graph.hpp"
#include "broker/driver/cuda/output/outputs.hpp"

namespace ctxbroker::broker::cuda {

static_assert(ipc::kMaxDynamicSharedBytes == +CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES &&
              ipc::kLocalBytes == +CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES &&
              ipc::kRequiredClusterWidth == +CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH);

constexpr std::size_t kCacheConfigIndex = ipc::kFunctionAttributes;

namespace {

/// Locked alone while some CUfunction's settings may be lower than a graph's node needs.
std::shared_mutex lowering_mutex;

}  // namespace

LaunchConfig::LaunchConfig(const ipc::LaunchShape& shape, CUstream stream)
    : config{shape.grid[0],  shape.grid[1],      shape.grid[2], shape.block[0],    shape.block[1],
             shape.block[2], shape.shared_bytes, stream,        attributes.data(), 0} {
  const auto add = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
    return (attributes[config.numAttrs++] = {.id = id}).value;
  };
  if (shape.cluster[0] != 0) {
    add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {shape.cluster[0], shape.cluster[1],
                                                             shape.cluster[2]};
  }
  if (shape.cluster_policy != 0) {
    add(CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE)
        .clusterSchedulingPolicyPreference =
        shape.cluster_policy == CU_CLUSTER_SCHEDULING_POLICY_SPREAD
            ? CU_CLUSTER_SCHEDULING_POLICY_SPREAD
            : CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING;
  }
  if (shape.cooperative != 0) add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1;
  for (const auto& [id, mode] :
       {std::pair<int, int>(ipc::kClusterModeAttribute, shape.cluster_mode),
        {ipc::kSharedModeAttribute, shape.shared_mode}}) {
    if (mode != 0) std::memcpy(&add(static_cast<CUlaunchAttributeID>(id)), &mode, sizeof mode);
  }
  if (shape.programmatic != 0 && stream != nullptr) {
    add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        .programmaticStreamSerializationAllowed = 1;
  }
}

Function::Function(CUfunction handle, std::optional<TagParameter> tag)
    : kernel_(std::make_shared<Kernel>()), tag_parameter_(tag) {
  kernel_->handle = handle;
  for (std::uint32_t attribute = 0; attribute < attributes.size(); ++attribute)
    read_attribute(attribute);
  kernel_->initial = kernel_->applied = own_settings();
  std::size_t offset = 0;
  std::size_t size = 0;
  while (api().cuFuncGetParamInfo(handle, parameters.size(), &offset, &size) == CUDA_SUCCESS) {
    parameters.push_back({static_cast<std::uint16_t>(offset), static_cast<std::uint16_t>(size)});
  }
  pointers_.resize(parameters.size());
  if (!tag) return;
  if (parameters.empty() || parameters.back().offset != tag->offset ||
      parameters.back().size != sizeof tag_) {
    throw Failure(
        Code::kNotSupported,
        "kernels that print or assert are not supported with this "
        "NVIDIA driver, which ignores a parameter that the broker adds; update ctxbroker");
  }
  parameters.pop_back();
}

std::unique_ptr<DriverFunction> Function::copy() const {
  auto other = std::make_unique<Function>(*this);
  other->version = new_version();
  return other;
}

void Function::read_attribute(std::uint32_t attribute) {
  const CUresult result = api().cuFuncGetAttribute(
      &attributes[attribute], static_cast<CUfunction_attribute>(attribute), handle());
  // Older GPUs lack the later ones, which are about clusters.
  if (attribute <= ipc::kMaxDynamicSharedBytes) check(result, "read a kernel's attribute");
  if (attribute >= ipc::kFirstAttributeAfterCuda13 && result != CUDA_SUCCESS)
    attributes[attribute] = ipc::kUnknownAttribute;
}

void Function::Kernel::apply(const Settings& settings) {
  for (std::size_t which = 0; which < settings.size(); ++which) {
    if (settings[which] == applied[which]) continue;
    check(which == kCacheConfigIndex
              ? api().cuFuncSetCacheConfig(handle, static_cast<CUfunc_cache>(settings[which]))
              : api().cuFuncSetAttribute(handle, static_cast<CUfunction_attribute>(which),
                                         settings[which]),
          "set a kernel's attribute");
    applied[which] = settings[which];
  }
}

Function::Settings Function::own_settings() const {
  Settings settings{};
  std::ranges::copy(attributes, settings.begin());
  settings[kCacheConfigIndex] = cache_config_;
  return settings;
}

// A graph may look at the settings long after its nodes were added. So those that allow something
// only ever rise, and those that demand something go with each launch instead.
Function::Settings Function::launch_settings(std::uint32_t shared_bytes) const {
  Settings settings = own_settings();
  settings[ipc::kMaxDynamicSharedBytes] = static_cast<std::int32_t>(shared_bytes);
  for (const std::size_t which : {+CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                  +CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED})
    settings[which] = std::max(settings[which], kernel_->applied[which]);
  std::copy_n(&kernel_->initial[ipc::kRequiredClusterWidth], 3,
              &settings[ipc::kRequiredClusterWidth]);
  return settings;
}

ipc::LaunchShape Function::with_required_clusters(ipc::LaunchShape shape) const {
  constexpr std::size_t kWidth = ipc::kRequiredClusterWidth;
  if (shape.cluster[0] != 0 || attributes[kWidth] == kernel_->initial[kWidth]) return shape;
  for (std::size_t axis = 0; axis < shape.cluster.size(); ++axis)
    shape.cluster[axis] = static_cast<std::uint8_t>(std::max(attributes[kWidth + axis], 1));
  return shape;
}

Function::Hold Function::prepare(const ipc::LaunchShape& shape) {
  if (std::shared_lock lock(kernel_->mutex);
      launch_settings(shape.shared_bytes) == kernel_->applied)
    return {.shared = std::move(lock)};
  std::unique_lock lock(kernel_->mutex);
  kernel_->apply(launch_settings(shape.shared_bytes));
  return {.alone = std::move(lock)};
}

std::shared_lock<std::shared_mutex> Function::keep_all_prepared() {
  return std::shared_lock(lowering_mutex);
}

template <class Ask>
void Function::under(const Settings& settings, const Ask& ask) {
  const std::lock_guard lowering(lowering_mutex);
  const std::lock_guard lock(kernel_->mutex);
  const Settings before = kernel_->applied;
  try {
    kernel_->apply(settings);
    ask();
  } catch (...) {
    kernel_->apply(before);
    throw;
  }
  kernel_->apply(before);
}

void Function::set(std::uint32_t attribute, std::int32_t value) {
  if (attribute == ipc::kCacheConfig && value >= 0 && value <= CU_FUNC_CACHE_PREFER_EQUAL) {
    cache_config_ = value;
    return;
  }
  if (attribute >= attributes.size())
    throw Failure(Code::kInvalidValue, "there is no such attribute");
  under(own_settings(), [&] {
    check(api().cuFuncSetAttribute(handle(), static_cast<CUfunction_attribute>(attribute), value),
          "set a kernel's attribute");
    read_attribute(attribute);
    kernel_->applied[attribute] = attributes[attribute];
  });
}

// A graph's node is checked as a launch is. Only instantiation judges the size of clusters, and
// grows the context.
void Function::check_launch(const ipc::LaunchShape& shape, bool grow) {
  const bool clusters = shape.cluster[0] != 0 || attributes[ipc::kRequiredClusterWidth] != 0 ||
                        attributes[CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET] != 0;
  Settings settings = own_settings();
  settings[ipc::kMaxDynamicSharedBytes] = std::max(settings[ipc::kMaxDynamicSharedBytes],
                                                   static_cast<std::int32_t>(shape.shared_bytes));
  const KernelLaunch launch{this, shape, std::vector<std::byte>(ipc::packed_size(parameters))};
  try {
    under(settings, [&] { try_as_graph(launch, grow || clusters); });
  } catch (const Failure& failure) {
    // On a full GPU, the graph may lack memory that the launch does not need.
    if (failure.code() == Code::kOutOfMemory && !grow) return;
    throw failure_of(static_cast<CUresult>(failure.code()), "launch the kernel in this shape");
  }
}

void** Function::point_into(Bytes packed) {
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    pointers_[i] = const_cast<std::byte*>(packed.data()) + parameters[i].offset;
  }
  if (tag_parameter_) {
    tag_ = Outputs::tag_for(output, *tag_parameter_);
    pointers_.back() = &tag_;
  }
  return pointers_.data();
}

std::uint64_t Function::occupancy(const ipc::Occupancy& question) {
  const LaunchConfig launch(question.shape);
  const auto threads = static_cast<int>(question.shape.block[0]);
  int count = 0;
  std::size_t bytes = 0;
  under(own_settings(), [&] {
    CUresult result = CUDA_ERROR_INVALID_VALUE;
    switch (question.kind) {
      case ipc::OccupancyKind::kBlocksPerMultiprocessor:
        result = api().cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
            &count, handle(), threads, question.shape.shared_bytes, question.argument);
        break;
      case ipc::OccupancyKind::kSharedBytesPerBlock:
        result = api().cuOccupancyAvailableDynamicSMemPerBlock(
            &bytes, handle(), static_cast<int>(question.argument), threads);
        break;
      case ipc::OccupancyKind::kClusters:
        result = api().cuOccupancyMaxActiveClusters(&count, handle(), &launch.config);
        break;
      case ipc::OccupancyKind::kClusterSize:
        result = api().cuOccupancyMaxPotentialClusterSize(&count, handle(), &launch.config);
        break;
    }
    check(result, "compute the occupancy");
  });
  return bytes + static_cast<std::uint64_t>(count);
}

}  // namespace ctxbroker::broker::cuda
