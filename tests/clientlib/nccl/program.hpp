// What the tests of libnccl.so.2 share. They use nccl.h and cuda.h alone, in forked children.
#pragma once

#include <cuda.h>
#include <nccl.h>

#include <cstdlib>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "tests/support/sandbox.hpp"

/// Throws unless the CUDA or NCCL call returns 0.
#define MUST(call) ::ctxbroker::test::must(call, #call)

namespace ctxbroker::test {

inline void must(int result, const char* call) {
  if (result != 0) throw std::runtime_error(call + (" gave " + std::to_string(result)));
}

/// Makes device 0 current, and returns a new stream.
inline CUstream open_device() {
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  MUST(cuInit(0));
  MUST(cuDevicePrimaryCtxRetain(&context, 0));
  MUST(cuCtxSetCurrent(context));
  MUST(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

template <class T>
class DeviceArray {
 public:
  explicit DeviceArray(const std::vector<T>& values) : count_(values.size()) {
    MUST(ncclMemAlloc(&memory_, count_ * sizeof(T)));
    MUST(cuMemcpyHtoD(address(), values.data(), count_ * sizeof(T)));
    MUST(cuStreamSynchronize(nullptr));
  }
  DeviceArray(const DeviceArray&) = delete;
  ~DeviceArray() { ncclMemFree(memory_); }

  [[nodiscard]] T* data() const { return static_cast<T*>(memory_); }
  [[nodiscard]] std::vector<T> read(CUstream stream) const {
    std::vector<T> values(count_);
    MUST(cuStreamSynchronize(stream));
    MUST(cuMemcpyDtoH(values.data(), address(), count_ * sizeof(T)));
    return values;
  }

 private:
  [[nodiscard]] CUdeviceptr address() const { return reinterpret_cast<CUdeviceptr>(memory_); }

  void* memory_ = nullptr;
  std::size_t count_;
};

struct Rank {
  int rank, size;
  ncclUniqueId id;
  CUstream stream = open_device();
  ncclComm_t comm = nullptr;

  void join() { MUST(ncclCommInitRank(&comm, size, id, rank)); }

  /// The sum of every rank's `value`.
  [[nodiscard]] int sum(ncclComm_t among, int value) const {
    const DeviceArray<int> array({value});
    MUST(ncclAllReduce(array.data(), array.data(), 1, ncclInt32, ncclSum, among, stream));
    return array.read(stream).front();
  }
};

/// Runs `body` in a process for each rank, on the broker that `broker_of` gives it.
inline void run_ranks(const std::vector<int>& broker_of, const std::function<void(Rank&)>& body) {
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  ncclUniqueId id{};
  MUST(ncclGetUniqueId(&id));
  const auto size = static_cast<int>(broker_of.size());
  in_processes(size, [&](int rank) {
    setenv("CTXBROKER_NAME", ("broker" + std::to_string(broker_of[rank])).c_str(), 1);
    Rank own{rank, size, id};
    body(own);
  });
}

}  // namespace ctxbroker::test
