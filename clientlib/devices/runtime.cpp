// Virtual devices for the CUDA runtime. The runtime itself, like NVIDIA's driver, knows only the
// real GPUs: this sits above it, and tells the driver drop-in which device of a GPU a thread means.
#include <dlfcn.h>

#include <climits>

#include "clientlib/cuda/base/failures.hpp"
#include "clientlib/cuda/context/regions.hpp"
#include "clientlib/cuda/context/stream.hpp"
#include "clientlib/devices/layout.hpp"

namespace ctxbroker::devices {
namespace {

using Word = std::uintptr_t;
using cuda::kOk;

// The runtime's codes that are used here have the driver's numbers.
using Result = CUresult;

void* runtime_library() {
  for (const char* name : {"libcudart.so.13", "libcudart.so.12"}) {
    if (void* const library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) return library;
  }
  return nullptr;
}

/// A function of the runtime, looked up at its first call.
class Real {
 public:
  explicit constexpr Real(const char* name) : name_(name) {}

  template <class... Arguments>
  Result operator()(Arguments... arguments) {
    if (function_ == nullptr) {
      void* const library = runtime_library();
      function_ = library != nullptr ? dlsym(library, name_) : nullptr;
    }
    if (function_ == nullptr) return CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND;
    return reinterpret_cast<Result (*)(Arguments...)>(function_.load())(arguments...);
  }

 private:
  const char* name_;
  std::atomic<void*> function_ = nullptr;
};
#define REAL(symbol)           \
  ([]() -> Real& {             \
    static Real real(#symbol); \
    return real;               \
  }())

template <class Body>
Result guarded(const Body& body) noexcept {
  try {
    const Result started = cuda::started() ? kOk : cuda::cuInit(0);
    return started == kOk ? body() : started;
  } catch (...) {
    return cuda::report_failure("a call of the CUDA runtime");
  }
}

/// For a bad ordinal, gives one that the runtime refuses in its own way.
int real_ordinal(int device) noexcept {
  if (guarded([] { return kOk; }) != kOk) return device;
  return device >= 0 && device < cuda::device_count() ? cuda::real_ordinal(device) : INT_MAX;
}

template <int... kPositions>
Result call_mapped(Real& real, std::array<Word, 6> words) noexcept {
  ((words[kPositions] = static_cast<Word>(real_ordinal(static_cast<int>(words[kPositions])))), ...);
  return std::apply([&](auto... each) { return real(each...); }, words);
}

/// The runtime has just given `*device`, a real ordinal, for something in `context`.
void refine(int* device, const cuda::Context* context) {
  if (context != nullptr && cuda::real_ordinal(context->device) == *device)
    *device = context->device;
}

// NOLINTBEGIN(readability-identifier-naming): the runtime's names.
Result cudaGetDeviceCount(int* count) noexcept {
  const Result result = REAL(cudaGetDeviceCount)(count);
  return result == kOk ? guarded([&] { return cuda::give(count, cuda::device_count()); }) : result;
}

Result cudaSetDevice(int device) noexcept {
  const Result result = REAL(cudaSetDevice)(real_ordinal(device));
  if (result != kOk) return result;
  return guarded([&] {
    cuda::primary_context(device).activate();
    cuda::primary_context(device).note_use();
    cuda::current_slot() = &cuda::primary_context(device);
    return kOk;
  });
}

Result cudaGetDevice(int* device) noexcept {
  const Result result = REAL(cudaGetDevice)(device);
  if (result == kOk) refine(device, cuda::current_slot());
  return result;
}

Result cudaStreamGetDevice(CUstream stream, int* device) noexcept {
  const Result result = REAL(cudaStreamGetDevice)(stream, device);
  return result == kOk
             ? guarded([&] { return cuda::give(device, cuda::stream_of(stream)->context.device); })
             : result;
}

struct PointerAttributes {
  int type, device;
};

Result cudaPointerGetAttributes(PointerAttributes* attributes, const void* pointer) noexcept {
  const Result result = REAL(cudaPointerGetAttributes)(attributes, pointer);
  if (result != kOk) return result;
  return guarded([&] {
    if (const auto region = cuda::regions().find(core::address_of(pointer)))
      refine(&attributes->device, region->context);
    return kOk;
  });
}

struct PeerCopy {
  struct End {
    std::array<std::uint64_t, 8> array_position_and_pointer;
    int device;
  } from, to;
  std::array<std::uint64_t, 3> extent;
};

template <class... Stream>
Result copy_3d(Real& real, const PeerCopy* given, Stream... stream) {
  if (given == nullptr) return real(given, stream...);
  PeerCopy mapped = *given;
  mapped.from.device = real_ordinal(given->from.device);
  mapped.to.device = real_ordinal(given->to.device);
  return real(&mapped, stream...);
}

Result cudaMemcpy3DPeer(const PeerCopy* copy) noexcept {
  return copy_3d(REAL(cudaMemcpy3DPeer), copy);
}

Result cudaMemcpy3DPeerAsync(const PeerCopy* copy, CUstream stream) noexcept {
  return copy_3d(REAL(cudaMemcpy3DPeerAsync), copy, stream);
}

/// The peer's handle could be this thread's own, so the peer goes by its ordinal.
Result change_peer(int peer, bool enable) noexcept {
  return guarded([&] {
    return cuda::set_peer_access(cuda::some_context(), cuda::primary_context(peer), enable);
  });
}

Result cudaDeviceEnablePeerAccess(int peer, unsigned flags) noexcept {
  return flags == 0 ? change_peer(peer, true) : CUDA_ERROR_INVALID_VALUE;
}

Result cudaDeviceDisablePeerAccess(int peer) noexcept { return change_peer(peer, false); }

/// For a call whose arguments are those of a driver call, which takes virtual ordinals.
template <auto kCall>
struct Direct;

template <class... Arguments, Result (*kCall)(Arguments...)>
struct Direct<kCall> {
  static Result call(Arguments... arguments) noexcept {
    return guarded([&] { return kCall(arguments...); });
  }
};

constexpr auto cudaDeviceCanAccessPeer = Direct<cuda::cuDeviceCanAccessPeer>::call;
constexpr auto cudaDeviceGetP2PAttribute = Direct<cuda::cuDeviceGetP2PAttribute>::call;
constexpr auto cudaDeviceGetDefaultMemPool = Direct<cuda::cuDeviceGetDefaultMemPool>::call;
constexpr auto cudaDeviceGetMemPool = Direct<cuda::cuDeviceGetMemPool>::call;
constexpr auto cudaDeviceSetMemPool = Direct<cuda::cuDeviceSetMemPool>::call;
constexpr auto cudaMemPoolCreate = Direct<cuda::cuMemPoolCreate>::call;
constexpr auto cudaMemPoolGetAccess = Direct<cuda::cuMemPoolGetAccess>::call;
constexpr auto cudaMemPoolSetAccess = Direct<cuda::cuMemPoolSetAccess>::call;
// NOLINTEND(readability-identifier-naming)

void* find_entry(std::string_view name) {
#define OWN(symbol) \
  if (name == #symbol) return reinterpret_cast<void*>(symbol);
#define MAPPED(symbol, ...)                                                              \
  if (name == #symbol) {                                                                 \
    return reinterpret_cast<void*>(+[](Word a, Word b, Word c, Word d, Word e, Word f) { \
      return call_mapped<__VA_ARGS__>(REAL(symbol), {a, b, c, d, e, f});                 \
    });                                                                                  \
  }
#include "clientlib/devices/runtime_table.inc"
  return nullptr;
}

}  // namespace

bool has_shared_runtime() { return runtime_library() != nullptr; }

}  // namespace ctxbroker::devices

extern "C" [[gnu::visibility("default")]] void* ctxbroker_runtime_entry(const char* symbol) {
  return ctxbroker::devices::find_entry(symbol);
}
