#include "broker/driver/cuda/function.hpp"

#include <cstring>

#include "broker/driver/cuda/graph.hpp"

namespace ctxbroker::broker::cuda {

static_assert(ipc::kMaxDynamicSharedBytes == +CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES &&
              ipc::kLocalBytes == +CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES &&
              ipc::kRequiredClusterWidth == +CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH);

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

Function::Function(CUfunction handle) : handle_(handle) {
  for (std::uint32_t attribute = 0; attribute < attributes.size(); ++attribute)
    read_attribute(attribute);
  allowed_shared_bytes_ = attributes[ipc::kMaxDynamicSharedBytes];
  std::size_t offset = 0;
  std::size_t size = 0;
  while (api().cuFuncGetParamInfo(handle_, parameters.size(), &offset, &size) == CUDA_SUCCESS) {
    parameters.push_back({static_cast<std::uint16_t>(offset), static_cast<std::uint16_t>(size)});
  }
  pointers_.resize(parameters.size());
}

void Function::read_attribute(std::uint32_t attribute) {
  const CUresult result = api().cuFuncGetAttribute(
      &attributes[attribute], static_cast<CUfunction_attribute>(attribute), handle_);
  // Older GPUs lack the later ones, which are about clusters.
  if (attribute <= ipc::kMaxDynamicSharedBytes) check(result, "read a kernel's attribute");
  if (attribute >= ipc::kFirstAttributeAfterCuda13 && result != CUDA_SUCCESS)
    attributes[attribute] = ipc::kUnknownAttribute;
}

void Function::set(std::uint32_t attribute, std::int32_t value) {
  if (attribute == ipc::kCacheConfig && value >= 0 && value <= CU_FUNC_CACHE_PREFER_EQUAL) {
    check(api().cuFuncSetCacheConfig(handle_, static_cast<CUfunc_cache>(value)),
          "set a kernel's cache");
    return;
  }
  if (attribute >= attributes.size())
    throw Failure(Code::kInvalidValue, "there is no such attribute");
  check(api().cuFuncSetAttribute(handle_, static_cast<CUfunction_attribute>(attribute), value),
        "set a kernel's attribute");
  read_attribute(attribute);
  if (attribute == ipc::kMaxDynamicSharedBytes) allowed_shared_bytes_ = attributes[attribute];
}

// A graph's node is checked as a launch is. Only instantiation judges the size of clusters, and
// makes room for a large stack.
void Function::check_launch(const ipc::LaunchShape& shape) {
  constexpr std::int32_t kDefaultStackBytes = 1024;
  const KernelLaunch launch{this, shape, std::vector<std::byte>(ipc::packed_size(parameters))};
  const bool large_stack = attributes[ipc::kLocalBytes] > kDefaultStackBytes;
  const bool clusters = shape.cluster[0] != 0 || attributes[ipc::kRequiredClusterWidth] != 0 ||
                        attributes[CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET] != 0;
  try {
    NativeGraph graph({.nodes = {{launch}}}, nullptr);
    if (large_stack || clusters) graph.instantiate();
  } catch (const Failure& failure) {
    // On a full GPU, the graph may lack memory that the launch does not need.
    if (failure.code() == Code::kOutOfMemory && !large_stack) return;
    throw failure_of(static_cast<CUresult>(failure.code()), "launch the kernel in this shape");
  }
}

void Function::allow_shared_bytes(std::int64_t bytes) {
  if (bytes == allowed_shared_bytes_) return;
  check(api().cuFuncSetAttribute(handle_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                 static_cast<int>(bytes)),
        "give a kernel that much shared memory");
  allowed_shared_bytes_ = bytes;
}

CUfunction Function::prepare(const ipc::LaunchShape& shape) {
  if (shape.shared_bytes > allowed_shared_bytes_) allow_shared_bytes(shape.shared_bytes);
  return handle_;
}

void** Function::point_into(Bytes packed) {
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    pointers_[i] = const_cast<std::byte*>(packed.data()) + parameters[i].offset;
  }
  return pointers_.data();
}

std::uint64_t Function::occupancy(const ipc::Occupancy& question) {
  allow_shared_bytes(attributes[ipc::kMaxDynamicSharedBytes]);
  const LaunchConfig launch(question.shape);
  const auto threads = static_cast<int>(question.shape.block[0]);
  int count = 0;
  std::size_t bytes = 0;
  CUresult result = CUDA_ERROR_INVALID_VALUE;
  switch (question.kind) {
    case ipc::OccupancyKind::kBlocksPerMultiprocessor:
      result = api().cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
          &count, handle_, threads, question.shape.shared_bytes, question.argument);
      break;
    case ipc::OccupancyKind::kSharedBytesPerBlock:
      result = api().cuOccupancyAvailableDynamicSMemPerBlock(
          &bytes, handle_, static_cast<int>(question.argument), threads);
      break;
    case ipc::OccupancyKind::kClusters:
      result = api().cuOccupancyMaxActiveClusters(&count, handle_, &launch.config);
      break;
    case ipc::OccupancyKind::kClusterSize:
      result = api().cuOccupancyMaxPotentialClusterSize(&count, handle_, &launch.config);
      break;
  }
  check(result, "compute the occupancy");
  return bytes + static_cast<std::uint64_t>(count);
}

}  // namespace ctxbroker::broker::cuda
