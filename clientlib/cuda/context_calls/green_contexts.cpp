// The driver's calls that divide a device's multiprocessors, and make green contexts of the parts.
#include <bit>
#include <utility>

#include "clientlib/cuda/context/stream.hpp"
#include "clientlib/cuda/context_calls/contexts.hpp"

namespace ctxbroker::cuda {
namespace {

/// What a CUdevResource has in its private bytes.
struct Resource {
  static constexpr std::uint64_t kMark = 0x6374'7862'7372'6573;

  std::uint64_t mark = kMark;
  ipc::Partition groups;
  std::uint64_t split;  ///< Which split has made it, or 0 if it can be split.
  CUdevice device;
  unsigned multiprocessors;  ///< Its groups may have a few more.
};

std::uint64_t new_id() {
  static std::atomic<std::uint64_t> last = 0;
  return ++last;
}

unsigned usual_group_size(CUdevice device) {
  return static_cast<unsigned>(gpu_of(device).session()->device().multiprocessor_group);
}

std::vector<std::int32_t> group_sizes(CUdevice device) {
  std::vector<std::byte> tail;
  gpu_of(device).session()->channel.call(ipc::GroupsList{}, {}, &tail);
  Bytes rest = tail;
  const std::size_t count = rest.size() / sizeof(std::int32_t);
  if (count == 0 || count > std::numeric_limits<ipc::Partition>::digits)
    refuse("green contexts on this GPU");
  return ipc::take_many<std::int32_t>(rest, count);
}

CUresult give_resource(CUdevResource* result, const Resource& resource) {
  at(result) = {};
  if (resource.groups == 0) return kOk;
  result->type = CU_DEV_RESOURCE_TYPE_SM;
  std::memcpy(result->_internal_padding, &resource, sizeof resource);
  const unsigned group = std::min(usual_group_size(resource.device), resource.multiprocessors);
  result->sm = {resource.multiprocessors, group, group};
  return kOk;
}

Resource resource_in(const CUdevResource& given) {
  require(given.type == CU_DEV_RESOURCE_TYPE_SM, "the resource is not of multiprocessors",
          CUDA_ERROR_INVALID_RESOURCE_TYPE);
  Resource resource{};
  std::memcpy(&resource, given._internal_padding, sizeof resource);
  require(resource.mark == Resource::kMark, "the resource is not from the driver");
  return resource;
}

/// Gives what `green` has, or else all that the job has of the device.
CUresult give_whole(CUdevResource* result, CUdevResourceType type, CUdevice device,
                    const GreenContext* green) {
  at(result);
  // CUDA 13.1 has these two for queues of work.
  if (static_cast<int>(type) == 1000 || static_cast<int>(type) == 10000)
    refuse("the work queues of green contexts");
  require(type == CU_DEV_RESOURCE_TYPE_SM, "there is no such type of resource",
          CUDA_ERROR_INVALID_RESOURCE_TYPE);
  if (green != nullptr) {
    return give_resource(
        result,
        {.groups = green->partition, .device = device, .multiprocessors = green->multiprocessors});
  }
  const std::int32_t all = gpu_of(device).session()->device().multiprocessors;
  return give_resource(result, {.groups = ~ipc::Partition{} >> (64 - group_sizes(device).size()),
                                .device = device,
                                .multiprocessors = static_cast<unsigned>(all)});
}

}  // namespace

CUresult cuDeviceGetDevResource(CUdevice device, CUdevResource* result, CUdevResourceType type) {
  return give_whole(result, type, device, nullptr);
}

CUresult cuCtxGetDevResource(CUcontext handle, CUdevResource* result, CUdevResourceType type) {
  return give_whole(result, type, current(handle).device, green_context_of(handle));
}

CUresult cuGreenCtxGetDevResource(CUgreenCtx handle, CUdevResource* result,
                                  CUdevResourceType type) {
  const GreenContext& green = active_green_context(handle);
  return give_whole(result, type, green.context.device, &green);
}

CUresult cuStreamGetDevResource(CUstream handle, CUdevResource* result, CUdevResourceType type) {
  const StreamRef stream = stream_of(handle);
  return give_whole(result, type, stream->context.device, stream->green);
}

// The flags ask for finer parts, or for room for large clusters. The broker's groups are fixed.
CUresult cuDevSmResourceSplitByCount(CUdevResource* results, unsigned* count,
                                     const CUdevResource* given, CUdevResource* remainder,
                                     unsigned flags, unsigned least) {
  const Resource whole = resource_in(at(given));
  require(whole.split == 0, "only a context's resource can be split again",
          CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION);
  require(count != nullptr && flags < 4 && (results == nullptr || *count > 0),
          "a null pointer, bad flags, or no room for a result");
  require(least <= whole.multiprocessors, "the resource has fewer multiprocessors",
          CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION);
  const unsigned usual = usual_group_size(whole.device);
  const auto size = static_cast<unsigned>(
      std::min<std::uint64_t>(ipc::round_up(std::max(least, 1U), usual), whole.multiprocessors));
  const std::vector<std::int32_t> sizes = group_sizes(whole.device);
  const unsigned most = std::min(results != nullptr ? *count : ~0U, whole.multiprocessors / size);

  std::vector<Resource> parts;
  Resource rest = whole;
  rest.split = new_id();
  Resource next{.split = rest.split, .device = whole.device};
  for (std::size_t group = 0; group < sizes.size() && parts.size() < most; ++group) {
    if ((whole.groups >> group & 1) == 0) continue;
    next.groups |= ipc::Partition{1} << group;
    next.multiprocessors += static_cast<unsigned>(sizes[group]);
    // The driver's leftover alone may not fit a cluster, so it is a part only of a whole like it.
    const bool is_leftover = std::has_single_bit(next.groups) && next.multiprocessors != usual;
    if (next.multiprocessors < size || (is_leftover && next.groups != whole.groups)) continue;
    rest.groups &= ~next.groups;
    rest.multiprocessors -= std::min(rest.multiprocessors, next.multiprocessors);
    next.multiprocessors = size;
    parts.push_back(std::exchange(next, {.split = rest.split, .device = whole.device}));
  }
  if (results != nullptr) {
    for (const Resource& part : parts) give_resource(results++, part);
    if (remainder != nullptr)
      give_resource(remainder, rest.multiprocessors > 0 ? rest : Resource{});
  }
  return give(count, parts.size());
}

// Nothing frees a description, so equal ones are the same object.
CUresult cuDevResourceGenerateDesc(CUdevResourceDesc* handle, CUdevResource* resources,
                                   unsigned count) {
  require(handle != nullptr && count > 0, "a null pointer, or no resource");
  Resource all = resource_in(list(resources, count).front());
  for (const CUdevResource& given : list(resources, count).subspan(1)) {
    const Resource more = resource_in(given);
    require(more.split == all.split && all.split != 0 && (more.groups & all.groups) == 0,
            "the resources are not different parts of one split",
            CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION);
    all.groups |= more.groups;
    all.multiprocessors += more.multiprocessors;
  }
  for (const auto& known : handles<Resource>().all()) {
    if (std::tie(known->groups, known->device, known->multiprocessors) ==
        std::tie(all.groups, all.device, all.multiprocessors))
      return give(handle, reinterpret_cast<CUdevResourceDesc>(known.get()));
  }
  return give(handle, handles<Resource>().add<CUdevResourceDesc>(std::make_shared<Resource>(all)));
}

CUresult cuGreenCtxCreate(CUgreenCtx* handle, CUdevResourceDesc description, CUdevice device,
                          unsigned flags) {
  const auto resource = handles<Resource>().find(description, CUDA_ERROR_INVALID_VALUE);
  Context& context = primary_context(device);
  require(handle != nullptr && flags <= CU_GREEN_CTX_DEFAULT_STREAM, "a null pointer or bad flags");
  require(&gpu_of(resource->device) == &context.gpu, "the resources are of another device",
          CUDA_ERROR_INVALID_DEVICE);
  context.session()->channel.call(
      ipc::PartitionAdd{resource->groups, static_cast<std::int32_t>(resource->multiprocessors)});
  const auto green = std::make_shared<GreenContext>(context, resource->groups,
                                                    resource->multiprocessors, new_id());
  green->streams.set_legacy(Stream::create(context, Stream::Kind::kLegacy, 0, green.get()));
  retain_primary(context);
  return give(handle, handles<GreenContext>().add<CUgreenCtx>(green));
}

CUresult cuGreenCtxDestroy(CUgreenCtx handle) {
  GreenContext& green = active_green_context(handle);
  core::Session& session = *green.context.session();
  session.channel.quietly([&] { session.progress.wait_for_all(&green); });
  const std::vector<StreamRef> streams = streams_of(green.context, &green);
  green.active = false;
  for (const StreamRef& stream : streams) {
    leave_capture(*stream);
    handles<Stream>().forget_with_context(stream.get());
  }
  green.streams.set_legacy(nullptr);
  if (green_context_of() == &green) cuda::cuCtxPopCurrent_v2(nullptr);
  return cuda::cuDevicePrimaryCtxRelease_v2(green.context.device);
}

CUresult cuCtxFromGreenCtx(CUcontext* result, CUgreenCtx handle) {
  return give(result, active_green_context(handle).handle());
}

CUresult cuGreenCtxGetId(CUgreenCtx handle, unsigned long long* id) {
  if (handle == nullptr) handle = reinterpret_cast<CUgreenCtx>(green_context_of());
  return give(id, active_green_context(handle).id);
}

CUresult cuGreenCtxRecordEvent(CUgreenCtx handle, CUevent event) {
  return cuda::cuCtxRecordEvent(active_green_context(handle).handle(), event);
}

CUresult cuGreenCtxWaitEvent(CUgreenCtx handle, CUevent event) {
  return cuda::cuCtxWaitEvent(active_green_context(handle).handle(), event);
}

}  // namespace ctxbroker::cuda
