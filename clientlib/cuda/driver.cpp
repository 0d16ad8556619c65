#include "clientlib/cuda/driver.hpp"

#include <pthread.h>

#include <cstdio>
#include <deque>
#include <set>

#include "clientlib/cuda/bridge.hpp"
#include "clientlib/cuda/host_device.hpp"
#include "clientlib/cuda/refusals.hpp"
#include "clientlib/devices/layout.hpp"
#include "ipc/gpu_name.hpp"

namespace ctxbroker::cuda {
namespace {

enum class Phase { kFresh, kStarted, kForked };
std::atomic<Phase> phase = Phase::kFresh;

struct Devices {
  std::deque<Gpu> gpus;
  std::vector<Gpu*> by_ordinal;
  int real = 0;
};

Devices& shown() { return forever<Devices>(); }

/// What this process is to see.
struct Selection {
  std::vector<int> gpus;  ///< Positions among `uuids`, in the order of their first devices.
  std::vector<std::string> uuids;
  std::vector<int> brokers;  ///< For each virtual device.
};

Selection select_virtual(const devices::Layout& layout) {
  Selection selection{.uuids = on_host() ? host_gpus() : devices::machine_gpus()};
  const std::vector<int> gpus = layout.choose_gpus(selection.uuids);
  std::vector<std::string> uuids(gpus.size());
  std::ranges::transform(gpus, uuids.begin(), [&](int gpu) { return selection.uuids[gpu]; });
  for (const int device : layout.visible(uuids)) {
    const int gpu = gpus[device % gpus.size()];
    if (std::ranges::count(selection.gpus, gpu) == 0) selection.gpus.push_back(gpu);
    selection.brokers.push_back(device / static_cast<int>(gpus.size()) % layout.brokers);
  }
  return selection;
}

/// The program's CUDA_VISIBLE_DEVICES counts virtual devices, so the driver gets the GPUs behind
/// them.
CUresult init_for(const Selection& selection) {
  constexpr const char* kVariable = "CUDA_VISIBLE_DEVICES";
  std::string real;
  for (const int gpu : selection.gpus) real += (real.empty() ? "" : ",") + selection.uuids[gpu];
  const char* const given = std::getenv(kVariable);
  const std::optional<std::string> own =
      given != nullptr ? std::optional<std::string>(given) : std::nullopt;
  setenv(kVariable, real.c_str(), 1);
  const CUresult result = CTXBROKER_NVIDIA(cuInit)(0);
  if (own) {
    setenv(kVariable, own->c_str(), 1);
  } else {
    unsetenv(kVariable);
  }
  return result;
}

/// `names` has an entry for each real GPU, and `brokers` one for each virtual device, if any.
CUresult show(const std::vector<std::pair<CUdevice, std::string>>& names,
              std::vector<int> brokers) {
  if (names.empty()) return CUDA_ERROR_NO_DEVICE;
  Devices& all = shown();
  all.real = static_cast<int>(names.size());
  brokers.resize(std::max(brokers.size(), names.size()));
  for (const int broker : brokers) {
    const auto& name = names[all.by_ordinal.size() % names.size()];
    const auto known = std::ranges::find_if(
        all.gpus, [&](const Gpu& gpu) { return gpu.real == name.first && gpu.broker == broker; });
    all.by_ordinal.push_back(known != all.gpus.end()
                                 ? &*known
                                 : &all.gpus.emplace_back(name.first, name.second, broker));
  }
  return kOk;
}

std::string version_text(int version) { return ipc::text(version / 1000, '.', version / 10 % 100); }

CUresult find_gpus() {
  const std::optional<devices::Layout> layout = devices::Layout::from_environment();
  Selection selection = layout ? select_virtual(*layout) : Selection{};
  std::vector<std::pair<CUdevice, std::string>> names;
  if (on_host()) {
    if (!layout)
      selection.gpus = ipc::select_visible(host_gpus(), std::getenv("CUDA_VISIBLE_DEVICES"));
    for (const int index : selection.gpus) names.emplace_back(index, std::to_string(index));
    return show(names, selection.brokers);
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
  if (const CUresult result = layout ? init_for(selection) : CTXBROKER_NVIDIA(cuInit)(0);
      result != kOk)
    return result;
  for (const std::string& uuid : core::visible_gpus()) names.emplace_back(names.size(), uuid);
  return show(names, selection.brokers);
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
  if (phase == Phase::kForked) return;
  count_refusal(name);
  if (!started()) return;
  for (const Gpu& gpu : shown().gpus) {
    if (core::Session* const session = gpu.session_if_connected()) pass_on_refusals(*session);
  }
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
      const ipc::BrokerId first = core::choose_broker(backend, name, "");
      session_ = core::process_session(
          broker == 0 ? first : ipc::BrokerId(backend, name, ipc::text(first.name(), '-', broker)));
    } catch (const Failure& failure) {
      throw Failure(Code::kBrokerGone, failure.what());
    }
    callbacks_ = std::make_shared<core::Callbacks>(session_);
    connected_.store(session_.get(), std::memory_order_release);
    pass_on_refusals(*session_);
  }
  return session_;
}

core::Callbacks& Gpu::callbacks() {
  std::ignore = session();
  return *callbacks_;
}

int device_count() { return static_cast<int>(shown().by_ordinal.size()); }

int real_count() { return shown().real; }

void flush_frees() {
  for (const Gpu& gpu : shown().gpus) {
    if (core::Session* const session = gpu.session_if_connected()) session->memory.flush_frees();
  }
}

Gpu& gpu_of(CUdevice ordinal) {
  require(ordinal >= 0 && ordinal < device_count(), "there is no such device",
          CUDA_ERROR_INVALID_DEVICE);
  return *shown().by_ordinal[static_cast<std::size_t>(ordinal)];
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
  return on_host() ? give(version, kNewestKnownVersion)
                   : CTXBROKER_NVIDIA(cuDriverGetVersion)(version);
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
