#include "clientlib/cuda/driver.hpp"

#include <pthread.h>

#include <cstdio>
#include <deque>
#include <set>

#include "clientlib/cuda/bridge.hpp"
#include "clientlib/cuda/host_device.hpp"

namespace ctxbroker::cuda {
namespace {

enum class Phase { kFresh, kStarted, kForked };
std::atomic<Phase> phase = Phase::kFresh;

std::deque<Gpu>& gpus() { return forever<std::deque<Gpu>>(); }

std::string version_text(int version) { return ipc::text(version / 1000, '.', version / 10 % 100); }

CUresult find_gpus() {
  if (on_host()) {
    for (const int index : visible_host_gpus()) gpus().emplace_back(index, std::to_string(index));
    return gpus().empty() ? CUDA_ERROR_NO_DEVICE : kOk;
  }
  int version = 0;
  CTXBROKER_NVIDIA(cuDriverGetVersion)(&version);
  if (version < 13000) {
    say_once("the NVIDIA driver is for CUDA " + version_text(version) +
             ", which is too old; install 580 or later");
    return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
  }
  if (version >= 14000) {
    say_once("the NVIDIA driver is for CUDA " + version_text(version) +
             ", which is newer than this ctxbroker; calls that it added are refused by name");
  }
  if (const CUresult result = CTXBROKER_NVIDIA(cuInit)(0); result != kOk) return result;
  for (const std::string& uuid : core::visible_gpus())
    gpus().emplace_back(static_cast<CUdevice>(gpus().size()), uuid);
  return kOk;
}

}  // namespace

void say_once(const std::string& line) {
  constexpr std::size_t kMaxLines = 1000;
  struct Said {
    std::mutex mutex;
    std::set<std::string> lines;
  };
  // A forked child must take no lock of its parent's.
  if (Said& said = forever<Said>(); phase != Phase::kForked) {
    const std::lock_guard lock(said.mutex);
    if (said.lines.size() >= kMaxLines || !said.lines.insert(line).second) return;
  }
  std::fprintf(stderr, "ctxbroker: %s\n", line.c_str());
}

void report_refusal(std::string_view name) {
  say_once(ipc::text(ipc::printable(name), " is not supported"));
}

void refuse(std::string_view what) {
  report_refusal(what);
  throw Failure(Code::kNotSupported, what, " is not supported");
}

bool started() { return phase.load(std::memory_order_acquire) == Phase::kStarted; }

bool on_host() {
  static const bool host = core::default_backend() == ipc::Backend::kHost;
  return host;
}

const core::SessionRef& Gpu::session() {
  if (session_if_connected() != nullptr) return session_;
  const std::lock_guard lock(mutex_);
  if (!session_) {
    const ipc::Backend backend = on_host() ? ipc::Backend::kHost : ipc::Backend::kCuda;
    try {
      session_ = core::process_session(core::choose_broker(backend, name, ""));
    } catch (const Failure& failure) {
      throw Failure(Code::kBrokerGone, failure.what());
    }
    callbacks_ = std::make_shared<core::Callbacks>(session_);
    connected_.store(session_.get(), std::memory_order_release);
  }
  return session_;
}

core::Callbacks& Gpu::callbacks() {
  std::ignore = session();
  return *callbacks_;
}

int device_count() { return static_cast<int>(gpus().size()); }

Gpu& gpu_of(CUdevice ordinal) {
  require(ordinal >= 0 && ordinal < device_count(), "there is no such device",
          CUDA_ERROR_INVALID_DEVICE);
  return gpus()[static_cast<std::size_t>(ordinal)];
}

CUresult cuInit(unsigned flags) {
  require(flags == 0, "cuInit takes no flags");
  require(phase != Phase::kForked, "CUDA was started before fork()", CUDA_ERROR_NOT_INITIALIZED);
  static const CUresult result = [] {
    try {
      if (const CUresult found = find_gpus(); found != kOk) return found;
    } catch (const Failure& failure) {
      say_once(failure.what());
      return CUDA_ERROR_NO_DEVICE;
    }
    pthread_atfork(nullptr, nullptr, [] { phase = Phase::kForked; });
    phase = Phase::kStarted;
    return kOk;
  }();
  return result;
}

CUresult cuDriverGetVersion(int* version) {
  return on_host() ? give(version, 13000) : CTXBROKER_NVIDIA(cuDriverGetVersion)(version);
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  if (!on_host()) return CTXBROKER_NVIDIA(cuGetErrorName)(error, name);
  return (at(name) = error_name(error)) != nullptr ? kOk : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char** words) {
  return on_host() ? cuda::cuGetErrorName(error, words)
                   : CTXBROKER_NVIDIA(cuGetErrorString)(error, words);
}

// A profiler has to attach to the broker, where these would switch it for every client.
CUresult cuProfilerStart() { return kOk; }
CUresult cuProfilerStop() { return kOk; }

}  // namespace ctxbroker::cuda
