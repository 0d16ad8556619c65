#include "broker/driver/cuda/driver.hpp"

#include <bit>
#include <cstdio>

#include "broker/driver/cuda/api.hpp"
#include "broker/driver/cuda/graph.hpp"
#include "broker/driver/cuda/jit.hpp"
#include "broker/driver/cuda/module.hpp"
#include "broker/driver/cuda/output/handlers.hpp"
#include "broker/driver/cuda/output/outputs.hpp"
#include "broker/driver/cuda/streams.hpp"
#include "broker/driver/cuda/tensor_map.hpp"
#include "broker/driver/cuda/textures.hpp"
#include "ipc/memory/address_space.hpp"
#include "ipc/nvidia/gpu_name.hpp"

namespace ctxbroker::broker::cuda {
namespace {

std::vector<std::string> list_gpus() {
  int count = 0;
  check(api().cuDeviceGetCount(&count), "count the GPUs");
  std::vector<std::string> uuids;
  for (CUdevice gpu = 0; gpu < count; ++gpu) {
    CUuuid uuid{};
    check(api().cuDeviceGetUuid(&uuid, gpu), "identify a GPU");
    uuids.push_back(ipc::format_uuid(uuid.bytes));
  }
  return uuids;
}

ipc::Device describe(CUdevice gpu) {
  const auto attribute = [gpu](CUdevice_attribute which) {
    int value = 0;
    check(api().cuDeviceGetAttribute(&value, which, gpu), "read the GPU's properties");
    return static_cast<std::uint32_t>(value);
  };
  if (attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) == 0) {
    throw Failure(Code::kNoDevice, "this GPU or its driver lacks virtual memory management");
  }
  ipc::Device device{
      .compute_capability =
          static_cast<std::int32_t>(10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                                    attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)),
      .multiprocessors =
          static_cast<std::int32_t>(attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)),
      .multiprocessor_group = ipc::multiprocessor_group_of(
          static_cast<std::int32_t>(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR))),
      .max_grid = {attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X),
                   attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y),
                   attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z)},
      .max_block = {attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X),
                    attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y),
                    attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z)},
      .max_block_threads = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
      .max_shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      .shares_with_cuda = true};
  auto& name = device.name.characters;
  check(api().cuDeviceGetName(name.data(), name.size(), gpu), "read the GPU's name");
  check(api().cuDeviceTotalMem(&device.memory_bytes, gpu), "read the GPU's size");
  return device;
}

/// Only host memory that names a NUMA node can be exported.
CUmemLocation location_of(CUdevice gpu, Place place) {
  if (place == Place::kDevice) return {CU_MEM_LOCATION_TYPE_DEVICE, gpu};
  int node = 0;
  api().cuDeviceGetAttribute(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, gpu);
  return {CU_MEM_LOCATION_TYPE_HOST_NUMA, std::max(node, 0)};
}

class Memory : public PhysicalMemory {
 public:
  Memory(CUdevice gpu, std::uint64_t size, Place place, bool exportable)
      : location_{CU_MEM_LOCATION_TYPE_DEVICE, gpu}, size_(size) {
    const CUmemAllocationProp properties{
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = exportable ? kDescriptor : CU_MEM_HANDLE_TYPE_NONE,
        .location = location_of(gpu, place)};
    check(api().cuMemCreate(&handle_, size, &properties, 0),
          place == Place::kDevice ? "allocate device memory" : "allocate host memory");
  }
  Memory(CUdevice gpu, std::uint64_t size, const ipc::Fd& descriptor)
      : location_{CU_MEM_LOCATION_TYPE_DEVICE, gpu}, size_(size) {
    check(api().cuMemImportFromShareableHandle(
              &handle_, reinterpret_cast<void*>(std::intptr_t{descriptor.get()}), kDescriptor),
          "import device memory");
  }
  Memory(const Memory&) = delete;
  ~Memory() override { api().cuMemRelease(handle_); }

  [[nodiscard]] Lease map(Address address, Access access) const override {
    check(api().cuMemMap(address, size_, 0, handle_, 0), "map device memory");
    Lease lease = make_lease([address, size = size_] { api().cuMemUnmap(address, size); });
    const CUmemAccessDesc allowed{location_, access == Access::kRead
                                                 ? CU_MEM_ACCESS_FLAGS_PROT_READ
                                                 : CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    check(api().cuMemSetAccess(address, size_, &allowed, 1), "map device memory");
    return lease;
  }

  [[nodiscard]] ipc::Fd export_descriptor() override {
    int descriptor = -1;
    const CUresult result =
        api().cuMemExportToShareableHandle(&descriptor, handle_, kDescriptor, 0);
    if (ipc::is_device_fault(static_cast<Code>(result))) check(result, "export device memory");
    return ipc::Fd(result == CUDA_SUCCESS ? descriptor : -1);
  }

 private:
  static constexpr CUmemAllocationHandleType kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

  CUmemLocation location_;  // Of the GPU that uses it.
  std::uint64_t size_;
  CUmemGenericAllocationHandle handle_ = 0;
};

class ContextTarget : public WorkTarget {
 public:
  ContextTarget(std::shared_ptr<Context> context, Streams& streams, const PinnedRanges& pinned)
      : context_(std::move(context)), streams_(streams), pinned_(pinned) {}

  std::unique_ptr<DriverStream> create_stream(int priority) override {
    return streams_.create(context_, priority);
  }
  std::unique_ptr<DriverGraph> create_graph(GraphDescription description) override {
    return std::make_unique<Graph>(std::move(description), context_, pinned_, streams_);
  }
  Lease enter() override { return context_->enter(); }

 private:
  std::shared_ptr<Context> context_;
  Streams& streams_;
  const PinnedRanges& pinned_;
};

class CudaDriver : public Driver {
 public:
  explicit CudaDriver(CUdevice gpu)
      : gpu_(gpu),
        device_(describe(gpu)),
        context_(std::make_shared<Context>(gpu)),
        groups_(split_multiprocessors(gpu, static_cast<unsigned>(device_.multiprocessor_group))),
        streams_(static_cast<unsigned>(device_.multiprocessors), pinned_) {
    check(api().cuCtxGetStreamPriorityRange(nullptr, &device_.greatest_priority),
          "read the stream priorities");
    api().cuDeviceGetAttribute(
        &exports_memory_, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, gpu);
    check(api().cuEventCreate(&never_recorded_, CU_EVENT_DISABLE_TIMING), "create an event");
  }

  void bind_thread() override { api().cuCtxSetCurrent(context_->handle()); }

  [[nodiscard]] const ipc::Device& device() const override { return device_; }

  [[nodiscard]] DeviceMemory memory() const override {
    DeviceMemory memory{};
    check(api().cuMemGetInfo(&memory.free, &memory.total), "read the GPU's free memory");
    return memory;
  }

  [[nodiscard]] DriverOverhead overhead() const override {
    return {.context = 512 << 20, .growth = 256 << 20};
  }

  // The driver empties its buffer for printf only when it synchronizes, which the broker never
  // does. Only images that could not be redirected use that buffer.
  void flush_output() noexcept override {
    api().cuEventSynchronize(never_recorded_);
    std::fflush(stdout);
  }

  std::unique_ptr<KernelOutput> create_output() override { return outputs_.create(); }

  Lease reserve(Address address, std::uint64_t size) override {
    CUdeviceptr got = 0;
    check(api().cuMemAddressReserve(&got, size, ipc::kPageBytes, address, 0), "reserve addresses");
    Lease lease = make_lease([got, size] { api().cuMemAddressFree(got, size); });
    if (got != address) throw Failure(Code::kAddressTaken, "the broker uses these addresses");
    return lease;
  }

  std::unique_ptr<PhysicalMemory> create_memory(std::uint64_t size, Place place) override {
    return std::make_unique<Memory>(gpu_, size, place, exports_memory_ != 0);
  }

  std::unique_ptr<PhysicalMemory> import_memory(const ipc::Fd& descriptor, std::uint64_t size,
                                                Place /*place*/) override {
    return std::make_unique<Memory>(gpu_, size, descriptor);
  }

  SharedWithCuda create_exportable(std::uint64_t size) override {
    CUdeviceptr address = 0;
    check(api().cuMemAlloc(&address, size), "allocate device memory");
    Lease lease = make_lease([address] { api().cuMemFree(address); });
    CUipcMemHandle handle{};
    check(api().cuIpcGetMemHandle(&handle, address), "make a CUDA IPC handle");
    return {address, size, std::bit_cast<ipc::CudaHandle>(handle), std::move(lease)};
  }

  SharedWithCuda open_exported(const ipc::CudaHandle& handle) override {
    CUdeviceptr address = 0;
    const CUresult result = api().cuIpcOpenMemHandle(
        &address, std::bit_cast<CUipcMemHandle>(handle), CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    if (result != CUDA_SUCCESS) {
      const Failure failure = failure_of(result, "open the CUDA IPC handle");
      if (ipc::is_device_fault(failure.code())) throw Failure(failure);
      throw Failure(Code::kNotFound, failure.what(), "; its process must still hold the memory");
    }
    Lease lease = make_lease([address] { api().cuIpcCloseMemHandle(address); });
    CUdeviceptr base = 0;
    std::size_t size = 0;
    check(api().cuMemGetAddressRange(&base, &size, address), "measure the shared memory");
    return {address, base + size - address, handle, std::move(lease)};
  }

  Lease pin(Address address, std::uint64_t size) override { return pinned_.pin(address, size); }

  std::unique_ptr<DriverStream> create_stream(int priority) override {
    return whole_.create_stream(priority);
  }

  std::unique_ptr<DriverGraph> create_graph(GraphDescription description) override {
    return whole_.create_graph(std::move(description));
  }

  [[nodiscard]] std::vector<std::int32_t> multiprocessor_groups() const override {
    std::vector<std::int32_t> sizes(groups_.size());
    std::ranges::transform(groups_, sizes.begin(), [](const CUdevResource& group) {
      return static_cast<std::int32_t>(group.sm.smCount);
    });
    return sizes;
  }

  std::shared_ptr<WorkTarget> create_partition(std::span<const std::size_t> groups) override {
    std::vector<CUdevResource> chosen;
    for (const std::size_t group : groups) chosen.push_back(groups_.at(group));
    return std::make_shared<ContextTarget>(std::make_shared<Context>(gpu_, chosen), streams_,
                                           pinned_);
  }

  void grow_pools(PoolUse more) noexcept override { streams_.grow_pools(more); }

  std::unique_ptr<DriverModule> load(const ModuleSource& source, JitLog& log) override {
    return load_module(source, log, handlers_.addresses());
  }

  std::unique_ptr<DriverLinker> create_linker(std::span<const ipc::JitOption> options) override {
    return make_linker(options);
  }

  std::shared_ptr<DriverArray> create_array(const ipc::ArrayShape& shape) override {
    return cuda::create_array(shape);
  }

  DriverTexture create_texture(const ipc::TextureCreate& description, DriverArray* array) override {
    return cuda::create_texture(description, array);
  }

  ipc::TensorMap encode(const ipc::TensorMapEncode& description) override {
    return encode_tensor_map(description);
  }

  std::uint64_t raise_context_limit(std::uint32_t limit, std::uint64_t at_least) override {
    if (limit >= CU_LIMIT_MAX) throw Failure(Code::kInvalidValue, "there is no limit ", limit);
    std::size_t value = 0;
    check(api().cuCtxGetLimit(&value, static_cast<CUlimit>(limit)), "read the limit");
    if (value >= at_least) return value;
    check(api().cuCtxSetLimit(static_cast<CUlimit>(limit), at_least),
          "raise the limit of the shared context");
    check(api().cuCtxGetLimit(&value, static_cast<CUlimit>(limit)), "read the limit");
    return value;
  }

  void lower_context_limit(std::uint32_t limit, std::uint64_t to) override {
    check(api().cuCtxSetLimit(static_cast<CUlimit>(limit), to),
          "lower the limit of the shared context");
  }

 private:
  CUdevice gpu_;
  int exports_memory_ = 0;
  ipc::Device device_;
  std::shared_ptr<Context> context_;
  std::vector<CUdevResource> groups_;
  PinnedRanges pinned_;
  Streams streams_;
  ContextTarget whole_{context_, streams_, pinned_};
  Outputs outputs_;
  LoadedHandlers handlers_;
  CUevent never_recorded_ = nullptr;
};

}  // namespace

std::string find_gpu(const std::string& name) {
  const std::vector<std::string> uuids = list_gpus();
  return uuids[ipc::find_gpu(uuids, name)];
}

std::unique_ptr<Driver> open_driver(const std::string& uuid) {
  return std::make_unique<CudaDriver>(static_cast<CUdevice>(ipc::find_gpu(list_gpus(), uuid)));
}

}  // namespace ctxbroker::broker::cuda
