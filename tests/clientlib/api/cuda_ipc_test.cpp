// Real CUDA IPC handles, between a client and a process that has its own context.
#include <cuda.h>
#include <dlfcn.h>

#include <bit>
#include <stdexcept>

#include "tests/clientlib/api/harness.hpp"

// <cuda.h> renames many functions to their _v2 forms, so the name is expanded before it is quoted.
#define QUOTED(name) #name
#define CALL_DRIVER(name, ...) call_driver<decltype(name)>(QUOTED(name), ##__VA_ARGS__)

namespace ctxbroker::test {
namespace {

constexpr std::size_t kCount = kMiB;
constexpr std::size_t kBytes = kCount * sizeof(std::uint32_t);

class CudaIpc : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(CudaIpc);

template <class Function, class... Arguments>
void call_driver(const std::string& name, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = driver == nullptr ? nullptr : dlsym(driver, name.c_str());
  if (function == nullptr) throw std::runtime_error("the driver has no " + name);
  const CUresult result = reinterpret_cast<Function*>(function)(arguments...);
  if (result != CUDA_SUCCESS) throw std::runtime_error(name + " gave " + std::to_string(result));
}

void make_own_context() {
  CUdevice device = 0;
  CUcontext context = nullptr;
  CALL_DRIVER(cuInit, 0U);
  CALL_DRIVER(cuDeviceGet, &device, 0);
  CALL_DRIVER(cuDevicePrimaryCtxRetain, &context, device);
  CALL_DRIVER(cuCtxSetCurrent, context);
}

void write_directly(CUdeviceptr address, const Bytes& bytes) {
  CALL_DRIVER(cuMemcpyHtoD, address, bytes.data(), bytes.size());
  CALL_DRIVER(cuStreamSynchronize, CUstream{});
}

Bytes read_directly(CUdeviceptr address) {
  Bytes bytes(kBytes);
  CALL_DRIVER(cuMemcpyDtoH, bytes.data(), address, bytes.size());
  return bytes;
}

TEST_P(CudaIpc, GivesATensorToAProcessWithItsOwnContext) {
  if (!on_gpu()) GTEST_SKIP() << "needs a GPU";
  Peer outsider([](const Line& line) {
    make_own_context();
    const auto handle = std::bit_cast<CUipcMemHandle>(line.receive<CudaIpcHandle>());
    CUdeviceptr address = 0;
    CALL_DRIVER(cuIpcOpenMemHandle, &address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    EXPECT_TRUE(same(read_directly(address), random_bytes(kBytes, 1)));
    write_directly(address, random_bytes(kBytes, 2));
    CALL_DRIVER(cuIpcCloseMemHandle, address);
  });
  const Session session(options());
  {
    const Tensor tensor(Buffer::exportable(session, kBytes), DType::kUint32, {kCount});
    session.stream().upload(tensor, random_bytes(kBytes, 1));
    session.synchronize();
    outsider.send(tensor.buffer().cuda_ipc_handle());
    outsider.finish();
    EXPECT_TRUE(same(session.stream().download<std::byte>(tensor), random_bytes(kBytes, 2)));
  }
  EXPECT_TRUE(broker_memory_becomes(session, 0));
}

TEST_P(CudaIpc, TakesATensorFromAProcessWithItsOwnContext) {
  if (!on_gpu()) GTEST_SKIP() << "needs a GPU";
  Peer outsider([](const Line& line) {
    make_own_context();
    CUdeviceptr address = 0;
    CUipcMemHandle handle{};
    CALL_DRIVER(cuMemAlloc, &address, kBytes);
    write_directly(address, random_bytes(kBytes, 1));
    CALL_DRIVER(cuIpcGetMemHandle, &handle, address);
    line.send(std::bit_cast<CudaIpcHandle>(handle));
    line.await();
    const Words expected(kCount, 7);
    EXPECT_TRUE(same(read_directly(address), std::as_bytes(std::span(expected))));
  });
  const auto handle = outsider.receive<CudaIpcHandle>();
  const Session observer(options());
  {
    const Client client(options());
    const Tensor tensor(Buffer::open(client.session, handle), DType::kUint32, {kCount});
    EXPECT_EQ(tensor.buffer().size(), kBytes);
    EXPECT_TRUE(same(client.stream.download<std::byte>(tensor), random_bytes(kBytes, 1)));
    client.stream.fill(tensor, 2U);
    client.triple_and_add(client.stream, tensor, 1);

    // Every client opens it in the same context, and one letting go must not close it for all.
    Buffer second = Buffer::open(observer, handle);
    client.stream.synchronize();
    EXPECT_TRUE(holds(observer.stream(), second, 7));
    second = Buffer();
    observer.synchronize();
    EXPECT_TRUE(holds(client.stream, tensor, 7));
  }
  EXPECT_TRUE(sessions_become(observer, 1));
  outsider.notify();
  outsider.finish();
}

TEST_P(CudaIpc, RefusesWhatItCannotDoAndTheSessionGoesOn) {
  const Client client(options());
  const Buffer exportable = Buffer::exportable(client.session, 1000);
  if (on_gpu()) {
    EXPECT_ERROR(kInvalidArgument, Buffer(client.session, 4 * kMiB).cuda_ipc_handle());
    EXPECT_THROW((void)Buffer::open(client.session, CudaIpcHandle()), Error);
  } else {
    EXPECT_ERROR(kNotSupported, exportable.cuda_ipc_handle());
    EXPECT_ERROR(kNotSupported, Buffer::open(client.session, CudaIpcHandle()));
  }
  EXPECT_EQ(exportable.size(), 1000U);
  client.stream.fill(exportable, 3U);
  client.stream.synchronize();
  const Session other(options());
  EXPECT_TRUE(holds(other.stream(), Buffer::open(other, exportable.ipc_handle()), 3));
}

}  // namespace
}  // namespace ctxbroker::test
