#include "tools/bench/subject.hpp"

#include <cuda.h>

#include <array>
#include <ctxbroker/ctxbroker.hpp>

#include "bench_kernels.hpp"
#include "tools/bench/own_context.hpp"

namespace ctxbroker::bench {
namespace {

constexpr const char* kKernel = "do_nothing";

class OnBroker final : public Subject {
 public:
  OnBroker(const Session& session, std::size_t bytes)
      : stream_(session),
        module_(session, bench_kernels()),
        kernel_(module_.kernel(kKernel)),
        buffer_(session, bytes),
        pinned_(session, bytes) {}

  void launch() override { stream_.launch(kernel_, {}, buffer_, 0U); }
  void upload(std::span<const std::byte> from) override { stream_.upload(buffer_, from); }
  void download(std::span<std::byte> to) override { stream_.download(to, buffer_); }
  void synchronize() override { stream_.synchronize(); }
  std::span<std::byte> pinned() override { return pinned_.span(); }

 private:
  Stream stream_;
  Module module_;
  Kernel kernel_;
  Buffer buffer_;
  PinnedBuffer pinned_;
};

class InOwnContext final : public Subject {
 public:
  InOwnContext(const std::string& gpu, std::size_t bytes) : context_(gpu), bytes_(bytes) {
    CUmodule module = nullptr;
    CTXBROKER_DRIVER_CALL(context_, cuModuleLoadData)(&module, bench_kernels().cuda.data());
    CTXBROKER_DRIVER_CALL(context_, cuModuleGetFunction)(&kernel_, module, kKernel);
    CTXBROKER_DRIVER_CALL(context_, cuStreamCreate)(&stream_, CU_STREAM_NON_BLOCKING);
    CTXBROKER_DRIVER_CALL(context_, cuMemAlloc)(&buffer_, bytes);
    CTXBROKER_DRIVER_CALL(context_, cuMemHostAlloc)(&pinned_, bytes, 0U);
  }

  void launch() override {
    unsigned count = 0;
    std::array<void*, 2> arguments{&buffer_, &count};
    launch_(kernel_, 1U, 1U, 1U, 1U, 1U, 1U, 0U, stream_, arguments.data(), nullptr);
  }
  void upload(std::span<const std::byte> from) override {
    CTXBROKER_DRIVER_CALL(context_, cuMemcpyHtoDAsync)(buffer_, from.data(), bytes_, stream_);
  }
  void download(std::span<std::byte> to) override {
    CTXBROKER_DRIVER_CALL(context_, cuMemcpyDtoHAsync)(to.data(), buffer_, bytes_, stream_);
  }
  void synchronize() override { synchronize_(stream_); }
  std::span<std::byte> pinned() override { return {static_cast<std::byte*>(pinned_), bytes_}; }

 private:
  OwnContext context_;
  // Looked up once, as that would be a large part of their time.
  OwnContext::Call<decltype(cuLaunchKernel)> launch_ =
      CTXBROKER_DRIVER_CALL(context_, cuLaunchKernel);
  OwnContext::Call<decltype(cuStreamSynchronize)> synchronize_ =
      CTXBROKER_DRIVER_CALL(context_, cuStreamSynchronize);
  std::size_t bytes_;
  CUfunction kernel_ = nullptr;
  CUstream stream_ = nullptr;
  CUdeviceptr buffer_ = 0;
  void* pinned_ = nullptr;
};

}  // namespace

std::unique_ptr<Subject> subject_on_broker(const Session& session, std::size_t bytes) {
  return std::make_unique<OnBroker>(session, bytes);
}

std::unique_ptr<Subject> subject_in_own_context(const std::string& gpu, std::size_t bytes) {
  return std::make_unique<InOwnContext>(gpu, bytes);
}

}  // namespace ctxbroker::bench
