// A table of invalid and unusual calls. Each row starts with the code that NVIDIA's driver gives.
//
// A row may pass null, but no destroyed or invented handle: NVIDIA's driver would crash on it.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "tests/clientlib/cuda/trace/trace.hpp"

/// A row's number is its line in this file.
#define ROW(model, function, ...) \
  row({#function, #__VA_ARGS__, "", #model}, __LINE__, [&] { return CU(function)(__VA_ARGS__); })
/// A row that runs during a capture of `stream`. `ending` is what cuStreamEndCapture then gives.
#define CAPTURED(model, ending, ...) \
  captured(#ending, #__VA_ARGS__, [&] { ROW(model, __VA_ARGS__); })

namespace ctxbroker::test {
namespace {

constexpr std::size_t kSize = 4096;
constexpr std::size_t kHuge = std::size_t{1} << 50;
constexpr unsigned kBadFlags = 0x4000'0000;
constexpr CUdevice kBadDevice = 99;

/// A value that the enumeration does not name.
template <class Enum>
Enum bad(unsigned value) {
  return static_cast<Enum>(value);
}

/// A copy of `value` with one field changed. It lives until the end of the row.
template <class T>
struct Changed {
  template <class Field>
  Changed(const T& original, Field T::*field, std::type_identity_t<Field> to) : value(original) {
    value.*field = to;
  }
  operator T*() { return &value; }  // NOLINT(google-explicit-constructor)
  T value;
};
#define WITH(original, field, to) \
  Changed(original, &std::remove_cvref_t<decltype(original)>::field, to)

/// Places for results that nothing reads.
struct Outputs {
  int number;
  unsigned flags;
  float time;
  std::size_t size;
  unsigned long long wide;
  char text[256];
  const char* name;
  void* pointer;
  CUdeviceptr address;
  CUuuid uuid;
  CUcontext context;
  CUstream stream;
  CUevent event;
  CUmemoryPool pool;
  CUmemGenericAllocationHandle handle;
  CUipcMemHandle memory_handle;
  CUipcEventHandle event_handle;
  CUmodule module;
  CUlibrary library;
  CUfunction function;
  CUkernel kernel;
  CUgraph graph;
  CUgraphNode node;
  CUgraphExec executable;
  CUstreamCaptureStatus status;
  CUuserObject object;
};

class Edges {
 public:
  explicit Edges(const std::set<std::size_t>& skipped) : skipped_(skipped) {}
  void run();

  // Public, so that rows read without underscores.
  Outputs out{};
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  CUstream other_stream = nullptr;
  CUevent event = nullptr;
  CUdeviceptr device = 0;
  CUdeviceptr other_device = 0;
  void* pinned = nullptr;
  alignas(kSize) char pageable[2 * kSize] = {};
  CUmodule module = nullptr;
  CUfunction linger = nullptr;
  std::uint32_t zero = 0;
  void* arguments[1] = {&zero};
  CUhostFn nothing = [](void*) {};

 private:
  void row(Step step, std::size_t number, const std::function<CUresult()>& call);
  void captured(const char* ending, const char* words, const std::function<void()>& body);
  void make_objects();

  void before_init();
  void without_context();
  void devices();
  void contexts();
  void streams();
  void events();
  void allocation();
  void pointers();
  void pools();
  void virtual_memory();
  void host_pages();
  void green_contexts();
  void copies();
  void boxes();
  void fills();
  void interprocess();
  void modules();
  void kernels();
  void gpu_code();
  void graphs();
  void capture();

  const std::set<std::size_t>& skipped_;
  bool may_synchronize_ = false;
};

/// Ends the process if the call breaks the context. The caller can then run again without the row.
void Edges::row(Step step, std::size_t number, const std::function<CUresult()>& call) {
  step.detail = "row " + std::to_string(number);
  CUresult afterwards = CUDA_SUCCESS;
  trace(step, [&] {
    if (skipped_.contains(number)) return std::string("SKIPPED");
    const std::string result = name_of(call());
    if (may_synchronize_) afterwards = CU(cuCtxSynchronize)();
    return afterwards == CUDA_SUCCESS ? result : result + ", then " + name_of(afterwards);
  });
  if (afterwards != CUDA_SUCCESS) throw Abandoned(step.detail + " broke the context");
}

void Edges::captured(const char* ending, const char* words, const std::function<void()>& body) {
  MUST(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  may_synchronize_ = false;
  body();
  trace_code({"cuStreamEndCapture", std::string("after ") + words, "", ending},
             [&] { return CU(cuStreamEndCapture)(stream, &out.graph); });
  may_synchronize_ = true;
}

/// Each family gets its own, as a row that wrongly succeeds may destroy one.
void Edges::make_objects() {
  MUST(cuCtxSetCurrent, context);
  MUST(cuStreamCreate, &stream, CU_STREAM_DEFAULT);
  MUST(cuStreamCreate, &other_stream, CU_STREAM_NON_BLOCKING);
  MUST(cuEventCreate, &event, CU_EVENT_DEFAULT);
  MUST(cuMemAlloc, &device, kSize);
  MUST(cuMemAlloc, &other_device, kSize);
  MUST(cuMemAllocHost, &pinned, kSize);
  MUST(cuModuleLoadData, &module, image().data());
  MUST(cuModuleGetFunction, &linger, module, "linger");
  may_synchronize_ = true;
}

void Edges::before_init() {
  ROW(SUCCESS, cuDriverGetVersion, &out.number);
  ROW(INVALID_VALUE, cuDriverGetVersion, nullptr);
  ROW(SUCCESS, cuGetErrorString, CUDA_ERROR_INVALID_VALUE, &out.name);
  ROW(INVALID_VALUE, cuGetErrorName, bad<CUresult>(998), &out.name);
  ROW(INVALID_VALUE, cuGetErrorString, bad<CUresult>(998), &out.name);
  ROW(SUCCESS, cuGetProcAddress, "cuInit", &out.pointer, 12000, 0, nullptr);
  ROW(ANY, cuGetProcAddress, "cuNoSuchCall", &out.pointer, 12000, 0, nullptr);
  ROW(ANY, cuGetProcAddress, "cuInit", &out.pointer, 99000, 0, nullptr);
  ROW(ANY, cuGetProcAddress, "cuInit", &out.pointer, 12000, kBadFlags, nullptr);
  ROW(NOT_INITIALIZED, cuDeviceGetCount, &out.number);
  ROW(NOT_INITIALIZED, cuDeviceGet, &out.number, 0);
  ROW(NOT_INITIALIZED, cuDeviceGetName, out.text, 256, 0);
  ROW(NOT_INITIALIZED, cuCtxGetCurrent, &out.context);
  ROW(NOT_INITIALIZED, cuCtxSetCurrent, nullptr);
  ROW(NOT_INITIALIZED, cuCtxSynchronize);
  ROW(NOT_INITIALIZED, cuDevicePrimaryCtxRetain, &out.context, 0);
  ROW(NOT_INITIALIZED, cuDevicePrimaryCtxGetState, 0, &out.flags, &out.number);
  ROW(NOT_INITIALIZED, cuMemAlloc, &out.address, kSize);
  ROW(NOT_INITIALIZED, cuStreamCreate, &out.stream, 0);
  ROW(NOT_INITIALIZED, cuEventCreate, &out.event, 0);
  ROW(NOT_INITIALIZED, cuModuleLoadData, &out.module, image().data());
  ROW(NOT_INITIALIZED, cuGraphCreate, &out.graph, 0);
  ROW(INVALID_VALUE, cuInit, kBadFlags);
}

void Edges::without_context() {
  MUST(cuInit, 0);
  ROW(SUCCESS, cuCtxGetCurrent, &out.context);
  ROW(SUCCESS, cuCtxSetCurrent, nullptr);
  ROW(INVALID_CONTEXT, cuCtxPopCurrent, &out.context);
  ROW(INVALID_CONTEXT, cuCtxGetDevice, &out.number);
  ROW(INVALID_CONTEXT, cuCtxGetFlags, &out.flags);
  ROW(INVALID_CONTEXT, cuCtxSynchronize);
  ROW(INVALID_CONTEXT, cuCtxGetLimit, &out.size, CU_LIMIT_STACK_SIZE);
  ROW(INVALID_CONTEXT, cuCtxGetApiVersion, nullptr, &out.flags);
  ROW(INVALID_CONTEXT, cuDevicePrimaryCtxRelease, 0);
  ROW(INVALID_CONTEXT, cuMemAlloc, &out.address, kSize);
  ROW(INVALID_CONTEXT, cuMemAllocHost, &out.pointer, kSize);
  ROW(INVALID_CONTEXT, cuMemGetInfo, &out.size, &out.size);
  ROW(INVALID_CONTEXT, cuMemHostRegister, pageable, kSize, 0);
  ROW(INVALID_CONTEXT, cuMemAllocAsync, &out.address, kSize, nullptr);
  ROW(INVALID_CONTEXT, cuStreamCreate, &out.stream, 0);
  ROW(INVALID_CONTEXT, cuStreamSynchronize, nullptr);
  ROW(INVALID_CONTEXT, cuStreamQuery, CU_STREAM_PER_THREAD);
  ROW(INVALID_CONTEXT, cuEventCreate, &out.event, 0);
  ROW(INVALID_CONTEXT, cuModuleLoadData, &out.module, image().data());
  ROW(ANY, cuMemFree, 0);
  ROW(ANY, cuGraphCreate, &out.graph, 0);
  ROW(SUCCESS, cuLibraryLoadData, &out.library, image().data(), nullptr, nullptr, 0, nullptr,
      nullptr, 0);
  ROW(SUCCESS, cuDeviceGetDefaultMemPool, &out.pool, 0);
  ROW(SUCCESS, cuMemGetAllocationGranularity, &out.size, &kPhysical,
      CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  ROW(SUCCESS, cuMemAddressReserve, &out.address, kPage, 0, 0, 0);
  ROW(SUCCESS, cuMemCreate, &out.handle, kPage, &kPhysical, 0);

  MUST(cuDevicePrimaryCtxRetain, &context, 0);
  make_objects();
  may_synchronize_ = false;
  MUST(cuCtxSetCurrent, nullptr);
  ROW(SUCCESS, cuStreamSynchronize, stream);
  ROW(SUCCESS, cuEventQuery, event);
  ROW(SUCCESS, cuPointerGetAttribute, &out.wide, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, device);
  ROW(INVALID_CONTEXT, cuMemsetD8, device, 0, kSize);
  ROW(INVALID_CONTEXT, cuMemcpyDtoH, pageable, device, kSize);
  ROW(ANY, cuEventRecord, event, stream);
  ROW(ANY, cuMemsetD8Async, device, 0, kSize, stream);
  ROW(ANY, cuLaunchKernel, linger, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr);
  ROW(ANY, cuFuncGetAttribute, &out.number, CU_FUNC_ATTRIBUTE_NUM_REGS, linger);
  ROW(ANY, cuMemFree, other_device);
}

void Edges::devices() {
  ROW(INVALID_VALUE, cuDeviceGetCount, nullptr);
  ROW(INVALID_VALUE, cuDeviceGet, nullptr, 0);
  ROW(INVALID_DEVICE, cuDeviceGet, &out.number, -1);
  ROW(INVALID_DEVICE, cuDeviceGet, &out.number, kBadDevice);
  ROW(INVALID_VALUE, cuDeviceGetName, nullptr, 256, 0);
  ROW(INVALID_DEVICE, cuDeviceGetName, out.text, 256, kBadDevice);
  ROW(INVALID_VALUE, cuDeviceTotalMem, nullptr, 0);
  ROW(INVALID_DEVICE, cuDeviceGetUuid, &out.uuid, kBadDevice);
  ROW(INVALID_VALUE, cuDeviceGetAttribute, nullptr, CU_DEVICE_ATTRIBUTE_WARP_SIZE, 0);
  ROW(INVALID_VALUE, cuDeviceGetAttribute, &out.number, bad<CUdevice_attribute>(250), 0);
  ROW(INVALID_DEVICE, cuDeviceGetAttribute, &out.number, CU_DEVICE_ATTRIBUTE_WARP_SIZE, kBadDevice);
  ROW(SUCCESS, cuDeviceCanAccessPeer, &out.number, 0, 0);
  ROW(INVALID_DEVICE, cuDeviceCanAccessPeer, &out.number, 0, kBadDevice);
  ROW(ERROR, cuDeviceGetByPCIBusId, &out.number, "nonsense");
}

void Edges::contexts() {
  ROW(INVALID_VALUE, cuCtxCreate, nullptr, nullptr, 0, 0);
  ROW(INVALID_VALUE, cuCtxCreate, &out.context, nullptr, kBadFlags, 0);
  ROW(INVALID_DEVICE, cuCtxCreate, &out.context, nullptr, 0, kBadDevice);
  ROW(INVALID_VALUE, cuCtxDestroy, nullptr);
  ROW(ERROR, cuCtxPushCurrent, nullptr);
  ROW(INVALID_VALUE, cuCtxGetCurrent, nullptr);
  ROW(INVALID_VALUE, cuCtxGetDevice, nullptr);
  ROW(INVALID_VALUE, cuCtxGetFlags, nullptr);
  ROW(SUCCESS, cuCtxGetId, nullptr, &out.wide);
  ROW(SUCCESS, cuCtxGetStreamPriorityRange, nullptr, nullptr);
  ROW(INVALID_VALUE, cuCtxGetLimit, nullptr, CU_LIMIT_STACK_SIZE);
  ROW(ERROR, cuCtxGetLimit, &out.size, bad<CUlimit>(15));
  ROW(ERROR, cuCtxSetLimit, bad<CUlimit>(15), 1);
  ROW(INVALID_VALUE, cuCtxSetFlags, kBadFlags);
  ROW(ERROR, cuCtxEnablePeerAccess, context, 0);
  ROW(ERROR, cuCtxDisablePeerAccess, context);
  ROW(INVALID_VALUE, cuDevicePrimaryCtxRetain, nullptr, 0);
  ROW(INVALID_DEVICE, cuDevicePrimaryCtxRetain, &out.context, kBadDevice);
  ROW(INVALID_DEVICE, cuDevicePrimaryCtxRelease, kBadDevice);
  ROW(INVALID_DEVICE, cuDevicePrimaryCtxReset, kBadDevice);
  ROW(INVALID_DEVICE, cuDevicePrimaryCtxGetState, kBadDevice, &out.flags, &out.number);
  ROW(INVALID_VALUE, cuDevicePrimaryCtxSetFlags, 0, kBadFlags);
  ROW(SUCCESS, cuDevicePrimaryCtxSetFlags, 0, CU_CTX_SCHED_AUTO);
  ROW(INVALID_CONTEXT, cuCtxDestroy, context);
}

void Edges::streams() {
  CUstreamAttrValue value{};
  ROW(INVALID_VALUE, cuStreamCreate, nullptr, 0);
  ROW(INVALID_VALUE, cuStreamCreate, &out.stream, kBadFlags);
  ROW(SUCCESS, cuStreamCreateWithPriority, &out.stream, 0, -1000);
  ROW(SUCCESS, cuStreamCreateWithPriority, &out.stream, 0, 1000);
  ROW(INVALID_HANDLE, cuStreamDestroy, nullptr);
  ROW(INVALID_HANDLE, cuStreamDestroy, CU_STREAM_LEGACY);
  ROW(INVALID_HANDLE, cuStreamDestroy, CU_STREAM_PER_THREAD);
  ROW(INVALID_VALUE, cuStreamGetFlags, stream, nullptr);
  ROW(INVALID_VALUE, cuStreamGetPriority, stream, nullptr);
  ROW(INVALID_VALUE, cuStreamGetCtx, stream, nullptr);
  ROW(INVALID_VALUE, cuStreamGetId, stream, nullptr);
  ROW(SUCCESS, cuStreamGetFlags, nullptr, &out.flags);
  ROW(SUCCESS, cuStreamGetDevice, CU_STREAM_PER_THREAD, &out.number);
  ROW(INVALID_VALUE, cuStreamGetAttribute, stream, CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &value);
  ROW(INVALID_VALUE, cuStreamSetAttribute, stream, CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &value);
  ROW(INVALID_HANDLE, cuStreamWaitEvent, stream, nullptr, 0);
  ROW(INVALID_VALUE, cuStreamWaitEvent, stream, event, kBadFlags);
  ROW(SUCCESS, cuStreamWaitEvent, stream, event, 0);
  ROW(INVALID_VALUE, cuLaunchHostFunc, stream, nullptr, nullptr);
  ROW(INVALID_VALUE, cuStreamAddCallback, stream, nullptr, nullptr, 0);
  const CUstreamCallback callback = [](CUstream, CUresult, void*) {};
  ROW(INVALID_VALUE, cuStreamAddCallback, stream, callback, nullptr, 1);
}

void Edges::events() {
  CUevent recorded = nullptr;
  MUST(cuEventCreate, &recorded, 0);
  MUST(cuEventRecord, recorded, stream);
  ROW(INVALID_VALUE, cuEventCreate, nullptr, 0);
  ROW(INVALID_VALUE, cuEventCreate, &out.event, kBadFlags);
  ROW(INVALID_VALUE, cuEventCreate, &out.event, CU_EVENT_INTERPROCESS);
  ROW(INVALID_HANDLE, cuEventDestroy, nullptr);
  ROW(INVALID_HANDLE, cuEventRecord, nullptr, stream);
  ROW(INVALID_HANDLE, cuEventQuery, nullptr);
  ROW(INVALID_HANDLE, cuEventSynchronize, nullptr);
  ROW(SUCCESS, cuEventQuery, event);
  ROW(SUCCESS, cuEventSynchronize, event);
  ROW(INVALID_HANDLE, cuEventElapsedTime, &out.time, event, recorded);
  ROW(INVALID_HANDLE, cuEventElapsedTime, &out.time, recorded, nullptr);
  ROW(ERROR, cuEventElapsedTime, nullptr, recorded, recorded);
  ROW(INVALID_VALUE, cuEventRecordWithFlags, event, stream, kBadFlags);
  ROW(ERROR, cuEventRecordWithFlags, event, stream, CU_EVENT_RECORD_EXTERNAL);
  ROW(ANY, cuStreamWaitEvent, stream, recorded, CU_EVENT_WAIT_EXTERNAL);
}

void Edges::allocation() {
  ROW(INVALID_VALUE, cuMemAlloc, nullptr, kSize);
  ROW(INVALID_VALUE, cuMemAlloc, &out.address, 0);
  ROW(OUT_OF_MEMORY, cuMemAlloc, &out.address, kHuge);
  ROW(OUT_OF_MEMORY, cuMemAlloc, &out.address, SIZE_MAX);
  ROW(INVALID_VALUE, cuMemAllocPitch, &out.address, &out.size, 100, 10, 3);
  ROW(INVALID_VALUE, cuMemAllocPitch, &out.address, &out.size, 0, 10, 4);
  ROW(INVALID_VALUE, cuMemAllocPitch, &out.address, nullptr, 100, 10, 4);
  ROW(ERROR, cuMemAllocPitch, &out.address, &out.size, kHuge, kHuge, 4);
  ROW(SUCCESS, cuMemFree, 0);
  ROW(INVALID_VALUE, cuMemFree, device + 256);
  ROW(INVALID_VALUE, cuMemFree, address_of(pageable));
  ROW(INVALID_VALUE, cuMemAllocHost, nullptr, kSize);
  ROW(ANY, cuMemAllocHost, &out.pointer, 0);
  ROW(INVALID_VALUE, cuMemHostAlloc, &out.pointer, kSize, kBadFlags);
  ROW(SUCCESS, cuMemHostAlloc, &out.pointer, kSize, CU_MEMHOSTALLOC_WRITECOMBINED);
  ROW(SUCCESS, cuMemFreeHost, nullptr);
  ROW(INVALID_VALUE, cuMemFreeHost, pageable);
  ROW(INVALID_VALUE, cuMemFreeHost, pointer_to(device));
  ROW(ANY, cuMemGetInfo, nullptr, nullptr);
  ROW(INVALID_VALUE, cuMemHostRegister, nullptr, kSize, 0);
  ROW(INVALID_VALUE, cuMemHostRegister, pageable, 0, 0);
  ROW(INVALID_VALUE, cuMemHostRegister, pageable, kSize, kBadFlags);
  ROW(ERROR, cuMemHostRegister, pinned, kSize, 0);
  ROW(HOST_MEMORY_NOT_REGISTERED, cuMemHostUnregister, pageable);
  ROW(ERROR, cuMemHostUnregister, nullptr);
  MUST(cuMemHostRegister, pageable, kSize, 0);
  ROW(HOST_MEMORY_ALREADY_REGISTERED, cuMemHostRegister, pageable, kSize, 0);
  ROW(HOST_MEMORY_ALREADY_REGISTERED, cuMemHostRegister, pageable + 16, kSize, 0);
  ROW(ERROR, cuMemHostUnregister, pageable + 16);
  ROW(INVALID_VALUE, cuMemFreeHost, pageable);
  ROW(SUCCESS, cuMemHostUnregister, pageable);
  ROW(ERROR, cuMemHostUnregister, pinned);
  ROW(INVALID_VALUE, cuMemFree, address_of(pinned));

  CUdeviceptr managed = 0;
  const CUmemLocation gpu{CU_MEM_LOCATION_TYPE_DEVICE, 0};
  ROW(INVALID_VALUE, cuMemAllocManaged, nullptr, kSize, CU_MEM_ATTACH_GLOBAL);
  ROW(INVALID_VALUE, cuMemAllocManaged, &managed, kSize, 0);
  MUST(cuMemAllocManaged, &managed, kSize, CU_MEM_ATTACH_GLOBAL);
  ROW(SUCCESS, cuMemAdvise, managed, kSize, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, gpu);
  ROW(INVALID_VALUE, cuMemAdvise, managed, kSize, CUmem_advise{}, gpu);
  ROW(INVALID_VALUE, cuMemAdvise, device, kSize, CU_MEM_ADVISE_SET_READ_MOSTLY, gpu);
  ROW(SUCCESS, cuMemPrefetchAsync, managed, kSize, gpu, 0, nullptr);
  ROW(INVALID_VALUE, cuMemPrefetchAsync, managed, kSize, gpu, 1, nullptr);
  ROW(ERROR, cuMemRangeGetAttribute, &out.pointer, 8, CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, managed,
      kSize);
  ROW(INVALID_VALUE, cuStreamAttachMemAsync, nullptr, managed, 0, CU_MEM_ATTACH_SINGLE);
  ROW(SUCCESS, cuMemFree, managed);

  ROW(SUCCESS, cuStreamWriteValue32, nullptr, device, 1, 0);
  ROW(SUCCESS, cuStreamWaitValue32, nullptr, device, 1, CU_STREAM_WAIT_VALUE_EQ);
  ROW(INVALID_VALUE, cuStreamWriteValue32, nullptr, device + 2, 1, 0);
  ROW(INVALID_VALUE, cuStreamWriteValue64, nullptr, device + 4, 1, 0);
  ROW(INVALID_VALUE, cuStreamWaitValue32, nullptr, address_of(pageable), 1, 0);
  CUstreamBatchMemOpParams write{.writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, device, {1}}};
  CUDA_BATCH_MEM_OP_NODE_PARAMS batch{context, 1, &write, 0};
  MUST(cuGraphCreate, &out.graph, 0);
  ROW(INVALID_VALUE, cuGraphAddBatchMemOpNode, &out.node, out.graph, nullptr, 0, nullptr);
  ROW(INVALID_VALUE, cuGraphAddBatchMemOpNode, &out.node, out.graph, nullptr, 0,
      WITH(batch, flags, 1));
  MUST(cuGraphAddBatchMemOpNode, &out.node, out.graph, nullptr, 0, &batch);
  ROW(SUCCESS, cuGraphBatchMemOpNodeGetParams, out.node, &batch);
  MUST(cuGraphDestroy, out.graph);

  CUarray array = nullptr;
  CUDA_ARRAY_DESCRIPTOR shape{0, 0, CU_AD_FORMAT_FLOAT, 1};
  ROW(INVALID_VALUE, cuArrayCreate, &array, &shape);
  shape = {16, 0, CU_AD_FORMAT_FLOAT, 3};
  ROW(INVALID_VALUE, cuArrayCreate, &array, &shape);
  shape.NumChannels = 1;
  MUST(cuArrayCreate, &array, &shape);
  ROW(SUCCESS, cuMemcpyDtoA, array, 4, device, 60);
  ROW(INVALID_VALUE, cuMemcpyDtoA, array, 8, device, 60);
  ROW(SUCCESS, cuArrayDestroy, array);

  MUST(cuMemFree, other_device);
  ROW(INVALID_VALUE, cuMemFree, other_device);
}

void Edges::pointers() {
  CUpointer_attribute type = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  void* results[] = {&out.wide};
  const unsigned yes = 1;
  ROW(INVALID_VALUE, cuPointerGetAttribute, nullptr, type, device);
  ROW(INVALID_VALUE, cuPointerGetAttribute, &out.wide, type, 0);
  ROW(INVALID_VALUE, cuPointerGetAttribute, &out.wide, bad<CUpointer_attribute>(31), device);
  ROW(INVALID_VALUE, cuPointerGetAttribute, &out.wide, CU_POINTER_ATTRIBUTE_HOST_POINTER, device);
  ROW(SUCCESS, cuPointerGetAttribute, &out.wide, CU_POINTER_ATTRIBUTE_BUFFER_ID, device);
  ROW(SUCCESS, cuPointerGetAttribute, &out.wide, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, device);
  ROW(SUCCESS, cuPointerGetAttributes, 1, &type, results, address_of(pageable));
  ROW(SUCCESS, cuPointerGetAttributes, 1, &type, results, 0);
  ROW(INVALID_VALUE, cuPointerGetAttributes, 1, nullptr, results, device);
  ROW(ANY, cuPointerGetAttributes, 0, &type, results, device);
  ROW(SUCCESS, cuPointerSetAttribute, &yes, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, device);
  ROW(INVALID_VALUE, cuPointerSetAttribute, &yes, type, device);
  ROW(SUCCESS, cuMemGetAddressRange, nullptr, nullptr, device);
  ROW(NOT_FOUND, cuMemGetAddressRange, &out.address, &out.size, address_of(pageable));
  ROW(INVALID_VALUE, cuMemHostGetDevicePointer, &out.address, pageable, 0);
  ROW(INVALID_VALUE, cuMemHostGetDevicePointer, &out.address, pinned, 1);
  ROW(INVALID_VALUE, cuMemHostGetDevicePointer, nullptr, pinned, 0);
  ROW(INVALID_VALUE, cuMemHostGetFlags, &out.flags, pageable);
}

void Edges::pools() {
  CUmemoryPool pool = nullptr;
  CUmemoryPool default_pool = nullptr;
  unsigned long long one = 1;
  MUST(cuMemPoolCreate, &pool, &kPool);
  MUST(cuDeviceGetDefaultMemPool, &default_pool, 0);
  ROW(INVALID_VALUE, cuMemAllocAsync, nullptr, kSize, stream);
  ROW(SUCCESS, cuMemAllocAsync, &out.address, 0, stream);
  ROW(OUT_OF_MEMORY, cuMemAllocAsync, &out.address, kHuge, stream);
  ROW(ERROR, cuMemAllocFromPoolAsync, &out.address, kSize, nullptr, stream);
  ROW(SUCCESS, cuMemFreeAsync, 0, stream);
  ROW(ERROR, cuMemFreeAsync, address_of(pageable), stream);
  ROW(ANY, cuMemFreeAsync, other_device, stream);
  ROW(INVALID_VALUE, cuMemPoolCreate, &out.pool, nullptr);
  ROW(INVALID_VALUE, cuMemPoolCreate, &out.pool,
      WITH(kPool, allocType, CU_MEM_ALLOCATION_TYPE_INVALID));
  ROW(ERROR, cuMemPoolCreate, &out.pool, WITH(kPool, location, CUmemLocation{}));
  ROW(INVALID_VALUE, cuMemPoolDestroy, nullptr);
  ROW(INVALID_VALUE, cuMemPoolDestroy, default_pool);
  ROW(INVALID_VALUE, cuMemPoolGetAttribute, pool, bad<CUmemPool_attribute>(0), &out.wide);
  ROW(INVALID_VALUE, cuMemPoolGetAttribute, pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, nullptr);
  ROW(INVALID_VALUE, cuMemPoolSetAttribute, pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &one);
  ROW(INVALID_VALUE, cuMemPoolSetAttribute, pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, &one);
  ROW(INVALID_VALUE, cuMemPoolTrimTo, nullptr, 0);
  ROW(ANY, cuMemPoolSetAccess, pool, WITH(kReadWrite, flags, CU_MEM_ACCESS_FLAGS_PROT_NONE), 1);
  ROW(INVALID_VALUE, cuDeviceSetMemPool, 0, nullptr);
  ROW(ERROR, cuDeviceGetDefaultMemPool, &out.pool, kBadDevice);
}

void Edges::virtual_memory() {
  CUdeviceptr range = 0;
  CUmemGenericAllocationHandle handle = 0;
  const CUmemLocation bad_device{CU_MEM_LOCATION_TYPE_DEVICE, kBadDevice};
  MUST(cuMemAddressReserve, &range, 4 * kPage, 0, 0, 0);
  MUST(cuMemCreate, &handle, kPage, &kPhysical, 0);
  ROW(INVALID_VALUE, cuMemAddressReserve, nullptr, kPage, 0, 0, 0);
  ROW(INVALID_VALUE, cuMemAddressReserve, &out.address, 0, 0, 0, 0);
  ROW(INVALID_VALUE, cuMemAddressReserve, &out.address, kPage + 1, 0, 0, 0);
  ROW(INVALID_VALUE, cuMemAddressReserve, &out.address, kPage, 3, 0, 0);
  ROW(INVALID_VALUE, cuMemAddressReserve, &out.address, kPage, 0, 0, 1);
  ROW(INVALID_VALUE, cuMemCreate, &out.handle, 0, &kPhysical, 0);
  ROW(INVALID_VALUE, cuMemCreate, &out.handle, kSize, &kPhysical, 0);
  ROW(INVALID_VALUE, cuMemCreate, &out.handle, kPage, nullptr, 0);
  ROW(INVALID_VALUE, cuMemCreate, &out.handle, kPage, &kPhysical, 1);
  ROW(ERROR, cuMemCreate, &out.handle, kPage, WITH(kPhysical, location, bad_device), 0);
  ROW(OUT_OF_MEMORY, cuMemCreate, &out.handle, std::size_t{1} << 40, &kPhysical, 0);
  ROW(INVALID_VALUE, cuMemRelease, 0);
  ROW(INVALID_VALUE, cuMemMap, range + kSize, kPage, 0, handle, 0);
  ROW(ERROR, cuMemMap, range, 2 * kPage, 0, handle, 0);
  ROW(ERROR, cuMemMap, range, kPage, kPage, handle, 0);
  ROW(INVALID_VALUE, cuMemMap, range, kPage, 0, handle, 1);
  ROW(INVALID_VALUE, cuMemMap, 0, kPage, 0, handle, 0);
  ROW(INVALID_VALUE, cuMemSetAccess, range, kPage, &kReadWrite, 1);
  ROW(ANY, cuMemUnmap, range, kPage);
  ROW(INVALID_VALUE, cuMemRetainAllocationHandle, &out.handle, pointer_to(range));
  ROW(INVALID_VALUE, cuMemRetainAllocationHandle, &out.handle, pointer_to(device));
  ROW(INVALID_VALUE, cuMemExportToShareableHandle, &out.number, handle,
      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  MUST(cuMemMap, range, kPage, 0, handle, 0);
  ROW(INVALID_VALUE, cuMemMap, range, kPage, 0, handle, 0);
  ROW(INVALID_VALUE, cuMemSetAccess, range, kPage, nullptr, 1);
  ROW(INVALID_VALUE, cuMemSetAccess, range, kPage, &kReadWrite, 0);
  ROW(INVALID_VALUE, cuMemSetAccess, range, 2 * kPage, &kReadWrite, 1);
  ROW(SUCCESS, cuMemSetAccess, range, kPage, &kReadWrite, 1);
  ROW(INVALID_VALUE, cuIpcGetMemHandle, &out.memory_handle, range);
  ROW(INVALID_VALUE, cuMemUnmap, range, kSize);
  ROW(INVALID_VALUE, cuMemAddressFree, range, kPage);
  ROW(ERROR, cuMemAddressFree, range, 4 * kPage);
  ROW(ERROR, cuMemFree, range);
}

void Edges::host_pages() {
  CUdeviceptr range = 0;
  CUmemGenericAllocationHandle handle = 0;
  const CUmemLocation node{CU_MEM_LOCATION_TYPE_HOST_NUMA, 0};
  const CUmemLocation no_node{CU_MEM_LOCATION_TYPE_HOST_NUMA, -1};
  const CUmemAllocationProp on_host{.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = node};
  ROW(INVALID_VALUE, cuMemCreate, &out.handle, 0, &on_host, 0);
  ROW(ERROR, cuMemCreate, &out.handle, kPage, WITH(on_host, location, no_node), 0);
  MUST(cuMemAddressReserve, &range, 2 * kPage, 0, 0, 0);
  MUST(cuMemCreate, &handle, kPage, &on_host, 0);
  MUST(cuMemMap, range, kPage, 0, handle, 0);
  ROW(INVALID_VALUE, cuMemMap, range, kPage, 0, handle, 0);
  ROW(SUCCESS, cuMemSetAccess, range, kPage, WITH(kReadWrite, location, node), 1);
  ROW(SUCCESS, cuMemSetAccess, range, kPage, &kReadWrite, 1);
  ROW(SUCCESS, cuMemsetD8, range, 1, kSize);
  ROW(SUCCESS, cuMemcpy, device, range, kSize);
  ROW(ERROR, cuMemFreeHost, pointer_to(range));
  ROW(SUCCESS, cuMemUnmap, range, kPage);
  ROW(SUCCESS, cuMemRelease, handle);
  ROW(SUCCESS, cuMemAddressFree, range, 2 * kPage);
}

void Edges::green_contexts() {
  CUdevResource whole{}, part{}, other{};
  CUdevResourceDesc description = nullptr;
  CUgreenCtx green = nullptr;
  unsigned count = 1;
  ROW(INVALID_VALUE, cuDeviceGetDevResource, 0, nullptr, CU_DEV_RESOURCE_TYPE_SM);
  ROW(ERROR, cuDeviceGetDevResource, kBadDevice, &whole, CU_DEV_RESOURCE_TYPE_SM);
  ROW(ERROR, cuDeviceGetDevResource, 0, &whole, CU_DEV_RESOURCE_TYPE_INVALID);
  MUST(cuDeviceGetDevResource, 0, &whole, CU_DEV_RESOURCE_TYPE_SM);
  ROW(INVALID_VALUE, cuDevSmResourceSplitByCount, &part, nullptr, &whole, nullptr, 0, 1);
  ROW(ERROR, cuDevSmResourceSplitByCount, &part, &count, &other, nullptr, 0, 1);
  ROW(ERROR, cuDevSmResourceSplitByCount, &part, &count, &whole, nullptr, 0, 100'000);
  count = 1;
  MUST(cuDevSmResourceSplitByCount, &part, &count, &whole, nullptr, 0, 1);
  ROW(ERROR, cuDevSmResourceSplitByCount, &other, &count, &part, nullptr, 0, 1);
  ROW(INVALID_VALUE, cuDevResourceGenerateDesc, nullptr, &part, 1);
  MUST(cuDevResourceGenerateDesc, &description, &part, 1);
  ROW(INVALID_VALUE, cuGreenCtxCreate, &green, description, 0, kBadFlags);
  ROW(ERROR, cuGreenCtxCreate, &green, description, kBadDevice, CU_GREEN_CTX_DEFAULT_STREAM);
  MUST(cuGreenCtxCreate, &green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM);
  ROW(INVALID_VALUE, cuGreenCtxStreamCreate, &out.stream, green, 0, 0);
  ROW(ERROR, cuGreenCtxGetId, nullptr, &out.wide);
  ROW(SUCCESS, cuGreenCtxRecordEvent, green, event);
  ROW(SUCCESS, cuGreenCtxWaitEvent, green, event);
  ROW(SUCCESS, cuCtxFromGreenCtx, &out.context, green);
  CUstream left = nullptr;
  MUST(cuGreenCtxStreamCreate, &left, green, CU_STREAM_NON_BLOCKING, 0);
  ROW(SUCCESS, cuGreenCtxDestroy, green);
  ROW(CONTEXT_IS_DESTROYED, cuStreamQuery, left);
  ROW(CONTEXT_IS_DESTROYED, cuStreamDestroy, left);
}

void Edges::copies() {
  ROW(SUCCESS, cuMemcpyHtoD, device, pageable, 0);
  ROW(SUCCESS, cuMemcpyHtoD, 0, nullptr, 0);
  ROW(SUCCESS, cuMemcpyAsync, 0, 0, 0, stream);
  ROW(INVALID_VALUE, cuMemcpyHtoD, 0, pageable, 16);
  ROW(INVALID_VALUE, cuMemcpyHtoD, device, nullptr, 16);
  ROW(INVALID_VALUE, cuMemcpyHtoD, device, pageable, kSize + 1);
  ROW(INVALID_VALUE, cuMemcpyHtoD, address_of(pageable), pinned, 16);
  ROW(INVALID_VALUE, cuMemcpyDtoH, nullptr, device, 16);
  ROW(INVALID_VALUE, cuMemcpyDtoH, pageable, 0, 16);
  ROW(INVALID_VALUE, cuMemcpyDtoH, pageable, device + 1, kSize);
  ROW(INVALID_VALUE, cuMemcpyDtoD, device, other_device, kHuge);
  ROW(INVALID_VALUE, cuMemcpyDtoD, device, address_of(pageable), 16);
  ROW(SUCCESS, cuMemcpyDtoD, device, address_of(pinned), 16);
  ROW(SUCCESS, cuMemcpyDtoD, device, device, 16);
  ROW(SUCCESS, cuMemcpy, address_of(pageable), address_of(pageable + 16), 16);
  ROW(ANY, cuMemcpyHtoD, address_of(pinned), pageable, 16);
  ROW(ANY, cuMemcpyDtoHAsync, static_cast<char*>(pinned) + 1, device, kSize, stream);

  std::size_t size = 16;
  std::size_t first = 0;
  std::size_t second = 1;
  CUmemcpyAttributes in_order{CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
  CUmemcpyAttributes no_order{};
  ROW(SUCCESS, cuMemcpyBatchAsync, &device, &other_device, &size, 1, &in_order, &first, 1, stream);
  ROW(INVALID_VALUE, cuMemcpyBatchAsync, &device, &other_device, &size, 1, &in_order, &first, 1,
      nullptr);
  ROW(ANY, cuMemcpyBatchAsync, &device, &other_device, &size, 0, &in_order, &first, 1, stream);
  ROW(INVALID_VALUE, cuMemcpyBatchAsync, &device, &other_device, &size, 1, &no_order, &first, 1,
      stream);
  ROW(INVALID_VALUE, cuMemcpyBatchAsync, &device, &other_device, &size, 1, &in_order, &second, 1,
      stream);
  ROW(INVALID_VALUE, cuMemcpyBatchAsync, nullptr, &other_device, &size, 1, &in_order, &first, 1,
      stream);
  ROW(INVALID_VALUE, cuMemcpy3DBatchAsync, 1, nullptr, 0, stream);
}

void Edges::boxes() {
  const CUDA_MEMCPY2D rows{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                           .srcDevice = other_device,
                           .srcPitch = 512,
                           .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                           .dstDevice = device,
                           .dstPitch = 512,
                           .WidthInBytes = 100,
                           .Height = 4};
  CUDA_MEMCPY3D layers = flat_copy(device, other_device, 100);
  layers.srcPitch = layers.dstPitch = 512;
  layers.Height = layers.Depth = layers.srcHeight = layers.dstHeight = 2;
  ROW(SUCCESS, cuMemcpy2D, &rows);
  ROW(INVALID_VALUE, cuMemcpy2D, nullptr);
  ROW(SUCCESS, cuMemcpy2D, WITH(rows, Height, 0));
  ROW(SUCCESS, cuMemcpy2D, WITH(rows, WidthInBytes, 0));
  ROW(INVALID_VALUE, cuMemcpy2D, WITH(rows, Height, 9));
  ROW(INVALID_VALUE, cuMemcpy2D, WITH(rows, dstPitch, 99));
  ROW(ANY, cuMemcpy2D, WITH(rows, dstPitch, 101));
  ROW(ANY, cuMemcpy2D, WITH(rows, dstPitch, 0));
  ROW(SUCCESS, cuMemcpy2DUnaligned, WITH(rows, dstPitch, 101));
  ROW(ANY, cuMemcpy2D, WITH(rows, srcXInBytes, 500));
  ROW(INVALID_VALUE, cuMemcpy2D, WITH(rows, srcY, 5));
  ROW(INVALID_VALUE, cuMemcpy2D, WITH(rows, srcDevice, 0));
  ROW(INVALID_VALUE, cuMemcpy2D, WITH(rows, srcMemoryType, bad<CUmemorytype>(7)));
  ROW(INVALID_VALUE, cuMemcpy2DAsync, WITH(rows, srcPitch, kHuge), stream);
  ROW(SUCCESS, cuMemcpy3D, &layers);
  ROW(INVALID_VALUE, cuMemcpy3D, nullptr);
  ROW(SUCCESS, cuMemcpy3D, WITH(layers, Depth, 0));
  ROW(INVALID_VALUE, cuMemcpy3D, WITH(layers, Depth, 5));
  ROW(INVALID_VALUE, cuMemcpy3D, WITH(layers, dstHeight, 1));
  ROW(ANY, cuMemcpy3D, WITH(layers, dstHeight, 0));
  ROW(ANY, cuMemcpy3D, WITH(layers, srcLOD, 1));
  ROW(INVALID_VALUE, cuMemcpy3DAsync, WITH(layers, dstZ, 3), stream);
}

void Edges::fills() {
  ROW(SUCCESS, cuMemsetD8, device, 1, 0);
  ROW(SUCCESS, cuMemsetD8, 0, 1, 0);
  ROW(INVALID_VALUE, cuMemsetD8, 0, 1, 16);
  ROW(INVALID_VALUE, cuMemsetD8, device, 1, kSize + 1);
  ROW(INVALID_VALUE, cuMemsetD8, address_of(pageable), 1, 16);
  ROW(INVALID_VALUE, cuMemsetD16, device + 1, 1, 16);
  ROW(INVALID_VALUE, cuMemsetD32, device + 2, 1, 16);
  ROW(INVALID_VALUE, cuMemsetD32Async, device, 1, kSize / 4 + 1, stream);
  ROW(SUCCESS, cuMemsetD2D8, device, 64, 1, 0, 4);
  ROW(SUCCESS, cuMemsetD2D8, device, 64, 1, 16, 0);
  ROW(INVALID_VALUE, cuMemsetD2D8, device, 15, 1, 16, 4);
  ROW(ANY, cuMemsetD2D8, device, 0, 1, 16, 1);
  ROW(INVALID_VALUE, cuMemsetD2D16, device, 65, 1, 16, 4);
  ROW(INVALID_VALUE, cuMemsetD2D32Async, device, 1024, 1, 16, 5, stream);
}

void Edges::interprocess() {
  CUevent shared = nullptr;
  CUipcMemHandle own_memory{};
  CUipcEventHandle own_event{};
  MUST(cuEventCreate, &shared, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
  ROW(SUCCESS, cuIpcGetMemHandle, &own_memory, device);
  ROW(SUCCESS, cuIpcGetEventHandle, &own_event, shared);
  ROW(INVALID_VALUE, cuIpcGetMemHandle, nullptr, device);
  ROW(INVALID_VALUE, cuIpcGetMemHandle, &out.memory_handle, 0);
  ROW(INVALID_VALUE, cuIpcGetMemHandle, &out.memory_handle, address_of(pinned));
  ROW(ANY, cuIpcGetMemHandle, &out.memory_handle, device + 256);
  ROW(ERROR, cuIpcOpenMemHandle, &out.address, CUipcMemHandle{},
      CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  ROW(ERROR, cuIpcOpenMemHandle, &out.address, own_memory, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  ROW(INVALID_VALUE, cuIpcOpenMemHandle, &out.address, own_memory, kBadFlags);
  ROW(ERROR, cuIpcCloseMemHandle, 0);
  ROW(ERROR, cuIpcCloseMemHandle, other_device);
  ROW(ERROR, cuIpcGetEventHandle, &out.event_handle, event);
  ROW(ERROR, cuIpcGetEventHandle, &out.event_handle, nullptr);
  ROW(ERROR, cuIpcOpenEventHandle, &out.event, CUipcEventHandle{});
  ROW(ANY, cuIpcOpenEventHandle, &out.event, own_event);
}

void Edges::modules() {
  CUlibrary library = nullptr;
  MUST(cuLibraryLoadData, &library, image().data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  ROW(INVALID_VALUE, cuModuleLoadData, nullptr, image().data());
  ROW(INVALID_VALUE, cuModuleLoadData, &out.module, nullptr);
  ROW(ERROR, cuModuleLoadData, &out.module,
      "This is no image, nor is it PTX, but it is long enough.");
  ROW(FILE_NOT_FOUND, cuModuleLoad, &out.module, "/no/such/file");
  ROW(INVALID_VALUE, cuModuleLoad, &out.module, nullptr);
  ROW(ERROR, cuModuleUnload, nullptr);
  ROW(NOT_FOUND, cuModuleGetFunction, &out.function, module, "missing");
  ROW(NOT_FOUND, cuModuleGetFunction, &out.function, module, "counter");
  ROW(ERROR, cuModuleGetFunction, &out.function, module, "");
  ROW(INVALID_VALUE, cuModuleGetFunction, &out.function, module, nullptr);
  ROW(INVALID_VALUE, cuModuleGetFunction, nullptr, module, "linger");
  ROW(INVALID_HANDLE, cuModuleGetFunction, &out.function, nullptr, "linger");
  ROW(NOT_FOUND, cuModuleGetGlobal, &out.address, &out.size, module, "missing");
  ROW(ERROR, cuModuleGetGlobal, &out.address, &out.size, module, "linger");
  ROW(SUCCESS, cuModuleGetGlobal, nullptr, &out.size, module, "counter");
  ROW(ANY, cuModuleGetGlobal, nullptr, nullptr, module, "counter");
  ROW(INVALID_VALUE, cuLibraryLoadData, &out.library, nullptr, nullptr, nullptr, 0, nullptr,
      nullptr, 0);
  ROW(ERROR, cuLibraryLoadFromFile, &out.library, "/no/such/file", nullptr, nullptr, 0, nullptr,
      nullptr, 0);
  ROW(NOT_FOUND, cuLibraryGetKernel, &out.kernel, library, "missing");
  ROW(ERROR, cuLibraryGetKernel, &out.kernel, nullptr, "linger");
  ROW(NOT_FOUND, cuLibraryGetGlobal, &out.address, &out.size, library, "missing");
  ROW(ERROR, cuLibraryUnload, nullptr);
  ROW(ERROR, cuKernelGetFunction, &out.function, nullptr);
  MUST(cuLibraryGetModule, &out.module, library);
  ROW(NOT_PERMITTED, cuModuleUnload, out.module);
}

void Edges::kernels() {
  std::size_t size = sizeof zero;
  std::size_t too_large = kSize;
  void* packed[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &zero, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                    CU_LAUNCH_PARAM_END};
  void* oversized[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, pinned, CU_LAUNCH_PARAM_BUFFER_SIZE,
                       &too_large, CU_LAUNCH_PARAM_END};
  std::fill_n(static_cast<char*>(pinned), kSize, 0);
  const CUlaunchConfig config{1, 1, 1, 1, 1, 1, 0, stream};
  ROW(INVALID_HANDLE, cuLaunchKernel, nullptr, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr);
  ROW(INVALID_VALUE, cuLaunchKernel, linger, 1, 1, 1, 1, 1, 1, 0, stream, nullptr, nullptr);
  ROW(INVALID_VALUE, cuLaunchKernel, linger, 1, 1, 1, 1, 1, 1, 0, stream, arguments, packed);
  ROW(ERROR, cuLaunchKernel, linger, 1, 1, 1, 1, 1, 1, 0, stream, nullptr, oversized);
  ROW(INVALID_VALUE, cuLaunchKernelEx, nullptr, linger, arguments, nullptr);
  ROW(INVALID_VALUE, cuLaunchKernelEx, WITH(config, gridDimX, 0x8000'0000), linger, arguments,
      nullptr);
  ROW(INVALID_VALUE, cuLaunchKernelEx, WITH(config, blockDimX, 1025), linger, arguments, nullptr);
  ROW(SUCCESS, cuLaunchKernelEx, WITH(config, blockDimZ, 64), linger, arguments, nullptr);
  ROW(SUCCESS, cuLaunchKernelEx, WITH(config, sharedMemBytes, 48 << 10), linger, arguments,
      nullptr);
  ROW(COOPERATIVE_LAUNCH_TOO_LARGE, cuLaunchCooperativeKernel, linger, 10'000, 1, 1, 1024, 1, 1, 0,
      stream, arguments);
  ROW(INVALID_VALUE, cuFuncGetAttribute, nullptr, CU_FUNC_ATTRIBUTE_NUM_REGS, linger);
  ROW(INVALID_VALUE, cuFuncGetAttribute, &out.number, bad<CUfunction_attribute>(31), linger);
  ROW(INVALID_HANDLE, cuFuncGetAttribute, &out.number, CU_FUNC_ATTRIBUTE_NUM_REGS, nullptr);
  ROW(INVALID_VALUE, cuFuncSetAttribute, linger, CU_FUNC_ATTRIBUTE_NUM_REGS, 1);
  ROW(INVALID_VALUE, cuFuncSetAttribute, linger, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
      1 << 20);
  ROW(INVALID_VALUE, cuFuncSetAttribute, linger, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
      101);
  ROW(INVALID_VALUE, cuFuncGetParamInfo, linger, 1, &out.size, &out.size);
  ROW(SUCCESS, cuFuncGetParamInfo, linger, 0, &out.size, nullptr);
  ROW(INVALID_VALUE, cuFuncGetName, nullptr, linger);
  ROW(INVALID_VALUE, cuOccupancyMaxActiveBlocksPerMultiprocessor, nullptr, linger, 32, 0);
  ROW(INVALID_VALUE, cuOccupancyMaxActiveBlocksPerMultiprocessor, &out.number, linger, 0, 0);
  ROW(ANY, cuOccupancyMaxActiveBlocksPerMultiprocessor, &out.number, linger, 2048, 0);
  ROW(SUCCESS, cuOccupancyMaxActiveBlocksPerMultiprocessor, &out.number, linger, 32, 1 << 20);
  ROW(ANY, cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, &out.number, linger, 32, 0,
      kBadFlags);
}

void Edges::gpu_code() {
  if (!on_gpu()) return;
  CUlinkState linker = nullptr;
  char bad_ptx[] = ".version 8.0\n.target sm_75\n.address_size 64\nnonsense";
  MUST(cuLinkCreate, 0, nullptr, nullptr, &linker);
  ROW(INVALID_PTX, cuModuleLoadData, &out.module, bad_ptx);
  ROW(UNSUPPORTED_PTX_VERSION, cuModuleLoadData, &out.module, ".version 99.0\n.target sm_75\n");
  ROW(ERROR, cuLinkCreate, 0, nullptr, nullptr, nullptr);
  ROW(ERROR, cuLinkAddFile, linker, CU_JIT_INPUT_PTX, "/no/such/file", 0, nullptr, nullptr);
  ROW(ERROR, cuLinkAddData, linker, CU_JIT_INPUT_PTX, bad_ptx, sizeof bad_ptx, "bad", 0, nullptr,
      nullptr);
  ROW(SUCCESS, cuLinkDestroy, linker);

  CUlaunchAttribute pairs{CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION};
  pairs.value.clusterDim = {2, 1, 1};
  CUlaunchAttribute crowds = pairs;
  crowds.value.clusterDim.x = 64;
  const CUlaunchConfig clustered{64, 1, 1, 1, 1, 1, 0, stream, &pairs, 1};
  ROW(ERROR, cuLaunchKernelEx, WITH(clustered, gridDimX, 3), linger, arguments, nullptr);
  ROW(ERROR, cuLaunchKernelEx, WITH(clustered, attrs, &crowds), linger, arguments, nullptr);

  CUtensorMap map{};
  const cuuint64_t extent[] = {16, 16};
  const cuuint32_t box[] = {4, 2};
  const cuuint32_t steps[] = {1, 1};
  const cuuint64_t stride = 64;
  const cuuint64_t odd_stride = 68;
  constexpr auto kType = CU_TENSOR_MAP_DATA_TYPE_UINT32;
  ROW(ANY, cuTensorMapEncodeTiled, &map, kType, 2, pointer_to(device), extent, &stride, box, steps,
      {}, {}, {}, {});
  ROW(ERROR, cuTensorMapEncodeTiled, &map, kType, 2, pointer_to(device + 4), extent, &stride, box,
      steps, {}, {}, {}, {});
  ROW(ERROR, cuTensorMapEncodeTiled, &map, kType, 0, pointer_to(device), extent, &stride, box,
      steps, {}, {}, {}, {});
  ROW(ERROR, cuTensorMapEncodeTiled, &map, kType, 2, pointer_to(device), extent, &odd_stride, box,
      steps, {}, {}, {}, {});
}

void Edges::graphs() {
  CUgraph graph = nullptr;
  CUgraph other_graph = nullptr;
  CUgraphNode first = nullptr;
  CUgraphNode second = nullptr;
  CUgraphNode foreign = nullptr;
  CUgraphExec executable = nullptr;
  CUDA_KERNEL_NODE_PARAMS kernel = one_block(linger, 1, arguments);
  const CUDA_MEMSET_NODE_PARAMS fill{device, 0, 1, 4, 16, 1};
  const CUDA_MEMCPY3D overrun = flat_copy(device, other_device, kSize + 1);
  const CUDA_HOST_NODE_PARAMS no_function{};
  CUDA_HOST_NODE_PARAMS host{nothing};
  CUgraphExecUpdateResultInfo why{};
  MUST(cuGraphCreate, &graph, 0);
  MUST(cuGraphCreate, &other_graph, 0);
  MUST(cuGraphAddKernelNode, &first, graph, nullptr, 0, &kernel);
  MUST(cuGraphAddEmptyNode, &second, graph, &first, 1);
  MUST(cuGraphAddEmptyNode, &foreign, other_graph, nullptr, 0);
  MUST(cuGraphInstantiate, &executable, graph, 0);
  const CUgraphNode twice[] = {first, first};
  ROW(INVALID_VALUE, cuGraphCreate, nullptr, 0);
  ROW(INVALID_VALUE, cuGraphCreate, &out.graph, 1);
  ROW(INVALID_VALUE, cuGraphDestroy, nullptr);
  ROW(INVALID_VALUE, cuGraphDestroyNode, nullptr);
  ROW(INVALID_VALUE, cuGraphClone, &out.graph, nullptr);
  ROW(INVALID_VALUE, cuGraphGetNodes, graph, nullptr, nullptr);
  ROW(INVALID_VALUE, cuGraphAddEmptyNode, &out.node, nullptr, nullptr, 0);
  ROW(INVALID_VALUE, cuGraphAddEmptyNode, &out.node, graph, nullptr, 1);
  ROW(INVALID_VALUE, cuGraphAddEmptyNode, &out.node, graph, &foreign, 1);
  ROW(INVALID_VALUE, cuGraphAddEmptyNode, &out.node, graph, twice, 2);
  ROW(INVALID_VALUE, cuGraphAddKernelNode, &out.node, graph, nullptr, 0, nullptr);
  ROW(INVALID_VALUE, cuGraphAddKernelNode, &out.node, graph, nullptr, 0,
      WITH(kernel, blockDimX, 0));
  ROW(ERROR, cuGraphAddKernelNode, &out.node, graph, nullptr, 0, WITH(kernel, func, nullptr));
  ROW(INVALID_VALUE, cuGraphAddMemsetNode, &out.node, graph, nullptr, 0, WITH(fill, elementSize, 3),
      context);
  ROW(INVALID_VALUE, cuGraphAddMemsetNode, &out.node, graph, nullptr, 0, WITH(fill, width, kSize),
      context);
  ROW(INVALID_VALUE, cuGraphAddMemcpyNode, &out.node, graph, nullptr, 0, &overrun, context);
  ROW(INVALID_VALUE, cuGraphAddHostNode, &out.node, graph, nullptr, 0, &no_function);
  ROW(ERROR, cuGraphAddEventRecordNode, &out.node, graph, nullptr, 0, nullptr);
  ROW(INVALID_VALUE, cuGraphAddChildGraphNode, &out.node, graph, nullptr, 0, nullptr);
  ROW(INVALID_VALUE, cuGraphAddMemFreeNode, &out.node, graph, nullptr, 0, device);
  ROW(INVALID_VALUE, cuGraphAddDependencies, graph, &first, &second, nullptr, 1);
  ROW(INVALID_VALUE, cuGraphAddDependencies, graph, &first, &first, nullptr, 1);
  ROW(INVALID_VALUE, cuGraphAddDependencies, graph, &first, &foreign, nullptr, 1);
  ROW(NOT_SUPPORTED, cuGraphRemoveDependencies, graph, &second, &first, nullptr, 1);
  ROW(INVALID_VALUE, cuGraphKernelNodeGetParams, second, &kernel);
  ROW(INVALID_VALUE, cuGraphHostNodeGetParams, first, &host);
  ROW(INVALID_VALUE, cuGraphChildGraphNodeGetGraph, first, &out.graph);
  ROW(INVALID_VALUE, cuGraphNodeFindInClone, &out.node, first, other_graph);
  ROW(INVALID_VALUE, cuGraphInstantiate, &out.executable, nullptr, 0);
  ROW(INVALID_VALUE, cuGraphInstantiate, &out.executable, graph, kBadFlags);
  ROW(INVALID_VALUE, cuGraphLaunch, nullptr, stream);
  ROW(INVALID_VALUE, cuGraphExecDestroy, nullptr);
  ROW(INVALID_VALUE, cuGraphExecKernelNodeSetParams, executable, foreign, &kernel);
  ROW(INVALID_VALUE, cuGraphExecHostNodeSetParams, executable, first, &host);
  ROW(INVALID_VALUE, cuGraphNodeSetEnabled, executable, second, 0);
  ROW(GRAPH_EXEC_UPDATE_FAILURE, cuGraphExecUpdate, executable, other_graph, &why);
  ROW(ANY, cuGraphAddDependencies, graph, &second, &first, nullptr, 1);
  ROW(ANY, cuGraphInstantiate, &out.executable, graph, 0);
  ROW(INVALID_VALUE, cuUserObjectCreate, &out.object, nullptr, nothing, 0,
      CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  ROW(INVALID_VALUE, cuUserObjectCreate, &out.object, nullptr, nothing, 1, 0);
  ROW(INVALID_VALUE, cuUserObjectRelease, nullptr, 1);
}

void Edges::capture() {
  const CUstreamCallback callback = [](CUstream, CUresult, void*) {};
  CUevent outside = nullptr;
  MUST(cuEventCreate, &outside, 0);
  MUST(cuEventRecord, outside, other_stream);
  ROW(STREAM_CAPTURE_UNSUPPORTED, cuStreamBeginCapture, nullptr, CU_STREAM_CAPTURE_MODE_GLOBAL);
  ROW(INVALID_VALUE, cuStreamBeginCapture, other_stream, bad<CUstreamCaptureMode>(3));
  ROW(ILLEGAL_STATE, cuStreamEndCapture, stream, &out.graph);
  ROW(INVALID_VALUE, cuStreamIsCapturing, stream, nullptr);
  ROW(ILLEGAL_STATE, cuStreamUpdateCaptureDependencies, stream, nullptr, nullptr, 0, 0);
  CAPTURED(ILLEGAL_STATE, ANY, cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  CAPTURED(STREAM_CAPTURE_UNSUPPORTED, STREAM_CAPTURE_INVALIDATED, cuStreamSynchronize, stream);
  CAPTURED(STREAM_CAPTURE_UNSUPPORTED, STREAM_CAPTURE_INVALIDATED, cuStreamQuery, stream);
  CAPTURED(STREAM_CAPTURE_UNSUPPORTED, STREAM_CAPTURE_INVALIDATED, cuCtxSynchronize);
  CAPTURED(STREAM_CAPTURE_UNSUPPORTED, STREAM_CAPTURE_INVALIDATED, cuMemAlloc, &out.address, kSize);
  CAPTURED(STREAM_CAPTURE_UNSUPPORTED, STREAM_CAPTURE_INVALIDATED, cuMemAllocHost, &out.pointer,
           kSize);
  CAPTURED(STREAM_CAPTURE_UNSUPPORTED, ANY, cuStreamAddCallback, stream, callback, nullptr, 0);
  CAPTURED(STREAM_CAPTURE_IMPLICIT, STREAM_CAPTURE_INVALIDATED, cuMemsetD8, device, 0, kSize);
  CAPTURED(STREAM_CAPTURE_IMPLICIT, STREAM_CAPTURE_INVALIDATED, cuMemcpyDtoH, pageable, device, 16);
  CAPTURED(STREAM_CAPTURE_IMPLICIT, SUCCESS, cuStreamIsCapturing, nullptr, &out.status);
  CAPTURED(STREAM_CAPTURE_ISOLATION, STREAM_CAPTURE_INVALIDATED, cuStreamWaitEvent, stream, outside,
           0);
  CAPTURED(SUCCESS, SUCCESS, cuStreamWaitEvent, stream, outside, CU_EVENT_WAIT_EXTERNAL);
  CAPTURED(SUCCESS, SUCCESS, cuMemsetD8Async, device, 0, kSize, other_stream);
  CAPTURED(SUCCESS, SUCCESS, cuStreamCreate, &out.stream, 0);
  CAPTURED(ANY, ANY, cuStreamSynchronize, other_stream);
  CAPTURED(ANY, ANY, cuEventQuery, outside);
  CAPTURED(ANY, ANY, cuEventSynchronize, outside);
  CAPTURED(ANY, ANY, cuMemcpyHtoDAsync, device, pageable, 16, stream);
  CAPTURED(ANY, ANY, cuMemcpyDtoHAsync, pageable, device, 16, stream);
  CAPTURED(ANY, ANY, cuModuleLoadData, &out.module, image().data());
  CAPTURED(INVALID_VALUE, ANY, cuLaunchKernel, linger, 0, 1, 1, 1, 1, 1, 0, stream, arguments,
           nullptr);
  CAPTURED(STREAM_CAPTURE_UNSUPPORTED, STREAM_CAPTURE_INVALIDATED, cuMemFree, other_device);

  captured("STREAM_CAPTURE_INVALIDATED", "a query of a captured event", [&] {
    MUST(cuEventRecord, event, stream);
    ROW(CAPTURED_EVENT, cuEventQuery, event);
    ROW(STREAM_CAPTURE_INVALIDATED, cuMemsetD8Async, device, 0, kSize, stream);
    ROW(SUCCESS, cuStreamIsCapturing, stream, &out.status);
  });
  const auto fork = [&] {
    MUST(cuEventRecord, event, stream);
    MUST(cuStreamWaitEvent, other_stream, event, 0);
    MUST(cuMemsetD8Async, device, 0, kSize, other_stream);
  };
  captured("STREAM_CAPTURE_UNJOINED", "a fork with no join", fork);
  ROW(ANY, cuEventQuery, event);
  ROW(ANY, cuStreamWaitEvent, stream, event, 0);
  captured("ERROR", "ending it on a forked stream", [&] {
    fork();
    ROW(STREAM_CAPTURE_UNMATCHED, cuStreamEndCapture, other_stream, &out.graph);
  });
}

void Edges::run() {
  begin_unit("before cuInit");
  before_init();
  begin_unit("no context");
  without_context();
  const std::pair<const char*, void (Edges::*)()> families[] = {
      {"devices", &Edges::devices},
      {"contexts", &Edges::contexts},
      {"streams", &Edges::streams},
      {"events", &Edges::events},
      {"allocation", &Edges::allocation},
      {"pointers", &Edges::pointers},
      {"pools", &Edges::pools},
      {"virtual memory", &Edges::virtual_memory},
      {"copies", &Edges::copies},
      {"2D and 3D copies", &Edges::boxes},
      {"fills", &Edges::fills},
      {"interprocess", &Edges::interprocess},
      {"modules", &Edges::modules},
      {"kernels", &Edges::kernels},
      {"GPU code", &Edges::gpu_code},
      {"graphs", &Edges::graphs},
      {"capture", &Edges::capture},
      {"host pages", &Edges::host_pages},
      {"green contexts", &Edges::green_contexts}};
  for (const auto& [name, family] : families) {
    begin_unit(name);
    make_objects();
    try {
      (this->*family)();
    } catch (const Abandoned&) {
      // A step that failed to set a row up costs only its family.
      if (CU(cuCtxSynchronize)() != CUDA_SUCCESS) throw;
    }
  }
}

}  // namespace

void trace_edges(const std::set<std::size_t>& skipped) { Edges(skipped).run(); }

}  // namespace ctxbroker::test
