#include "clientlib/cuda/launch.hpp"

#include "clientlib/cuda/entry.hpp"
#include "clientlib/cuda/stream.hpp"

namespace ctxbroker::cuda {
namespace {

constexpr std::size_t kMaxParameterBytes = 32 << 10;

void check_sizes(const core::Function& function, const ipc::LaunchShape& shape) {
  function.check(shape);
  require(shape.shared_bytes <=
              static_cast<std::uint32_t>(function.attribute(ipc::kMaxDynamicSharedBytes)),
          "the launch has more shared memory than its function allows");
}

void check_cluster(const core::Function& function, const ipc::LaunchShape& shape) {
  constexpr CUresult kBad = CUDA_ERROR_INVALID_CLUSTER_SIZE;
  const bool given = shape.cluster[0] != 0;
  const bool required = function.attribute(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH) != 0;
  if (!given && !required) {
    require(function.attribute(CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET) == 0,
            "the kernel needs a cluster size", kBad);
    return;
  }
  std::uint32_t blocks = 1;
  for (std::uint32_t axis = 0; axis < 3; ++axis) {
    const auto own = static_cast<std::uint32_t>(
        function.attribute(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH + axis));
    const std::uint32_t size = given ? shape.cluster[axis] : std::max(own, 1U);
    require(!given || !required || size == own, "the kernel requires another cluster size", kBad);
    require(size != 0 && shape.grid[axis] % size == 0, "the grid is not made of whole clusters",
            kBad);
    blocks *= size;
  }
  const bool large = function.attribute(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) != 0;
  require(blocks <= (function.session.device().compute_capability < 90 ? 1U
                     : large                                           ? 16U
                                                                       : 8U),
          "the cluster is too large", kBad);
}

/// `packed` has the size of the function's parameters.
void pack(const core::Function& function, void** arguments, void** extra,
          std::span<std::byte> packed) {
  require(arguments == nullptr || extra == nullptr, "arguments are given in two ways");
  if (packed.empty()) return;
  if (arguments != nullptr) {
    for (const auto [offset, size] : function.parameters()) {
      std::memcpy(&packed[offset], &at(static_cast<std::byte*>(*arguments++)), size);
    }
    return;
  }
  const void* buffer = nullptr;
  std::size_t size = 0;
  for (; at(extra) != CU_LAUNCH_PARAM_END; extra += 2) {
    require(*extra == CU_LAUNCH_PARAM_BUFFER_POINTER || *extra == CU_LAUNCH_PARAM_BUFFER_SIZE,
            "`extra` has an unknown entry");
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = extra[1];
    if (*extra == CU_LAUNCH_PARAM_BUFFER_SIZE) size = at(static_cast<std::size_t*>(extra[1]));
  }
  require(buffer != nullptr && size > 0, "`extra` has no buffer");
  require(size <= ipc::round_up(packed.size(), 64), "`extra` has more bytes than the parameters",
          CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
  size = std::min(size, packed.size());
  std::ranges::fill(packed.subspan(size), std::byte{0});
  std::memcpy(packed.data(), buffer, size);
}

CUresult launch(CUfunction handle, const ipc::LaunchShape& shape, CUstream stream_handle,
                void** arguments, void** extra) {
  const StreamRef stream = stream_of(stream_handle);
  Function* const function = function_of(handle, &stream->context);
  require(&function->context == &stream->context.home(),
          "the function and the stream are of different contexts", CUDA_ERROR_INVALID_HANDLE);
  core::Function& code = function->code();
  if (stream->capturing()) {
    try {
      check_attributes(code, shape);
      capture_work(*stream, kernel_work(function->shared_from_this(), shape, arguments, extra));
    } catch (const Failure& failure) {
      spoil_capture(*stream, result_for(failure.code()));
    }
    return kOk;
  }
  check_sizes(code, shape);
  check_attributes(code, shape);
  // On the heap and kept, as some threads have small stacks.
  auto& buffer = per_thread<std::array<std::byte, kMaxParameterBytes>>();
  const auto packed =
      std::span(buffer).first(std::min(ipc::packed_size(code.parameters()), buffer.size()));
  pack(code, arguments, extra, packed);
  stream->run([&] { code.launch(*stream->core, shape, packed); });
  static const char* const blocking = std::getenv("CUDA_LAUNCH_BLOCKING");
  if (blocking != nullptr && *blocking == '1') stream->core->synchronize();
  return kOk;
}

}  // namespace

void apply_attribute(ipc::LaunchShape& shape, CUlaunchAttributeID id,
                     const CUlaunchAttributeValue& value) {
  const auto small = [](unsigned size) { return static_cast<std::uint8_t>(std::min(size, 255U)); };
  switch (id) {
    case CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
      shape.cooperative = value.cooperative != 0 ? 1 : 0;
      break;
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
      shape.cluster = {small(value.clusterDim.x), small(value.clusterDim.y),
                       small(value.clusterDim.z)};
      break;
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
      shape.cluster_policy = small(value.clusterSchedulingPolicyPreference);
      break;
    case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
      shape.programmatic = value.programmaticStreamSerializationAllowed != 0 ? 1 : 0;
      break;
    case CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE:
      if (value.deviceUpdatableKernelNode.deviceUpdatable != 0)
        refuse("a kernel node that the device updates");
      break;
    default:
      require(id < 32, "launches have no such attribute");
  }
}

ipc::LaunchShape shape_of(const CUlaunchConfig& config) {
  ipc::LaunchShape shape{{config.gridDimX, config.gridDimY, config.gridDimZ},
                         {config.blockDimX, config.blockDimY, config.blockDimZ},
                         config.sharedMemBytes};
  for (const CUlaunchAttribute& attribute : list(config.attrs, config.numAttrs))
    apply_attribute(shape, attribute.id, attribute.value);
  return shape;
}

void check_attributes(core::Function& function, const ipc::LaunchShape& shape) {
  check_cluster(function, shape);
  if (shape.cooperative == 0) return;
  const std::uint64_t resident =
      function.session.device().multiprocessors *
      function.occupancy(
          {.shape = {.block = {shape.block[0] * shape.block[1] * shape.block[2], 1, 1},
                     .shared_bytes = shape.shared_bytes}});
  require(std::uint64_t{shape.grid[0]} * shape.grid[1] * shape.grid[2] <= resident,
          "the grid does not fit on the GPU at once", CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
}

KernelWork kernel_work(const FunctionRef& function, const ipc::LaunchShape& shape, void** arguments,
                       void** extra) {
  core::Function& code = function->code();
  check_sizes(code, shape);
  KernelWork work{function, shape, std::vector<std::byte>(ipc::packed_size(code.parameters()))};
  pack(code, arguments, extra, work.parameters);
  code.session.deferred.touch_all_in(work.parameters);
  return work;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void** extra) {
  return launch(function, {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes},
                stream, arguments, extra);
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned grid_x, unsigned grid_y,
                                   unsigned grid_z, unsigned block_x, unsigned block_y,
                                   unsigned block_z, unsigned shared_bytes, CUstream stream,
                                   void** arguments) {
  return launch(function,
                {.grid = {grid_x, grid_y, grid_z},
                 .block = {block_x, block_y, block_z},
                 .shared_bytes = shared_bytes,
                 .cooperative = 1},
                stream, arguments, nullptr);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void** extra) {
  const ipc::LaunchShape shape = shape_of(at(config));
  launch(function, shape, config->hStream, arguments, extra);
  // These events may fire before the kernel ends, and need not.
  for (const CUlaunchAttribute& attribute : list(config->attrs, config->numAttrs)) {
    CUevent event = attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT
                        ? attribute.value.programmaticEvent.event
                    : attribute.id == CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT
                        ? attribute.value.launchCompletionEvent.event
                        : nullptr;
    if (event != nullptr) cuda::cuEventRecord(event, config->hStream);
  }
  return kOk;
}

}  // namespace ctxbroker::cuda
