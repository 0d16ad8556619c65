#include "tests/clientlib/cuda/client.hpp"

#include <algorithm>

namespace ctxbroker::test {
namespace {

/// The words that the gate kernel watches and sets.
enum Flag { kOpen, kStarted, kGaveUp, kFlags };

}  // namespace

void require(CUresult code, const char* call, const char* file, int line) {
  if (code == CUDA_SUCCESS) return;
  const char* name = "an unknown code";
  cuGetErrorName(code, &name);
  throw std::runtime_error(std::string(file) + ":" + std::to_string(line) + ": " + call + " gave " +
                           (name != nullptr ? name : std::to_string(code)));
}

CUdeviceptr filled(std::uint32_t value) {
  const CUdeviceptr words = get(cuMemAlloc, kBytes);
  OK(cuMemsetD32(words, value, kWords));
  OK(cuStreamSynchronize(nullptr));
  return words;
}

CUdeviceptr map_page(CUdeviceptr address, CUmemGenericAllocationHandle page, CUdevice device) {
  OK(cuMemMap(address, kPage, 0, page, 0));
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, device}, kReadWrite.flags};
  OK(cuMemSetAccess(address, kPage, &access, 1));
  return address;
}

CUdeviceptr reserve_and_map(CUmemGenericAllocationHandle page, CUdevice device) {
  return map_page(get(cuMemAddressReserve, kPage, 0, 0, 0), page, device);
}

Words read(CUdeviceptr from, CUstream stream, std::size_t count) {
  Words words(count);
  OK(cuMemcpyDtoHAsync(words.data(), from, count * sizeof(std::uint32_t), stream));
  OK(cuStreamSynchronize(stream));
  return words;
}

Client::Client() {
  OK(cuInit(0));
  OK(cuDevicePrimaryCtxRetain(&context, 0));
  OK(cuCtxSetCurrent(context));
  OK(cuModuleLoadData(&module, image().data()));
  OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  OK(cuStreamCreate(&other_stream, CU_STREAM_NON_BLOCKING));
  triple_and_add_function = function("triple_and_add");
  linger_function = function("linger");
  gate_function = function("gate");
  (void)read(filled(0), stream);
}

CUfunction Client::function(const char* name) const {
  CUfunction found = get(cuModuleGetFunction, module, name);
  OK(cuFuncLoad(found));  // Left to the first launch, this would wait for running kernels.
  return found;
}

void Client::triple_and_add(CUdeviceptr words, std::uint32_t add, CUstream on) const {
  TripleAndAdd arguments(words, add);
  OK(cuLaunchKernel(triple_and_add_function, 1, 1, 1, kWords, 1, 1, 0, on, arguments.list,
                    nullptr));
}

void Client::dawdle(CUstream on) const {
  std::uint32_t microseconds = 50'000;
  void* arguments[] = {&microseconds};
  OK(cuLaunchKernel(linger_function, 1, 1, 1, 1, 1, 1, 0, on, arguments, nullptr));
}

void in_client(const std::function<void(Client&)>& body) {
  in_processes(1, [&](int) {
    Client client;
    body(client);
  });
}

Gate::Gate(const Client& client, CUstream stream)
    : flags_(static_cast<std::uint32_t*>(get(cuMemAllocHost, kFlags * sizeof *flags_))) {
  std::fill_n(flags_, kFlags, 0);
  void* arguments[] = {&flags_};
  OK(cuLaunchKernel(client.gate_function, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr));
  EXPECT_TRUE(eventually([&] { return std::atomic_ref(flags_[kStarted]) != 0; }));
}

void Gate::open() {
  EXPECT_EQ(std::atomic_ref(flags_[kGaveUp]).load(), 0U) << "something waited for a blocked stream";
  std::atomic_ref<std::uint32_t> flag(flags_[kOpen]);
  flag = 1;
}

void count_call(void* counter) { ++*static_cast<std::atomic<int>*>(counter); }

}  // namespace ctxbroker::test
