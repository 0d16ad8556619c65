#include "clientlib/cuda/memory/cublas_pool.hpp"

#include <dlfcn.h>
#include <unwind.h>

#include <map>

#include "clientlib/cuda/context/context.hpp"
#include "util/setting.hpp"

namespace ctxbroker::cuda {
namespace {

constexpr std::uint64_t kLeastPoolBytes = 4 << 20;

bool is_cublas_create(std::uintptr_t function) {
  // dladdr searches a library's symbols one by one.
  auto& known = per_thread<std::map<std::uintptr_t, bool>>();
  const auto [entry, is_new] = known.try_emplace(function, false);
  if (Dl_info found{}; is_new && dladdr(pointer_to(function), &found) != 0) {
    entry->second = found.dli_sname != nullptr && found.dli_saddr == pointer_to(function) &&
                    std::string_view(found.dli_sname) == "cublasCreate_v2";
  }
  return entry->second;
}

bool within_cublas_create() {
  struct Frames {
    std::array<std::uintptr_t, 20> functions{};
    std::size_t count = 0;
  } frames;
  _Unwind_Backtrace(
      [](_Unwind_Context* frame, void* result) {
        Frames& seen = *static_cast<Frames*>(result);
        seen.functions[seen.count++] = _Unwind_GetRegionStart(frame);
        return seen.count < seen.functions.size() ? _URC_NO_REASON : _URC_END_OF_STACK;
      },
      &frames);
  return std::ranges::any_of(std::span(frames.functions).first(frames.count), is_cublas_create);
}

}  // namespace

std::shared_ptr<void> defer_cublas_pool(const core::SessionRef& session, std::uint64_t size) {
  static const bool allowed = util::setting("CTXBROKER_DEFER_POOLS") != "0";
  if (!allowed || size < kLeastPoolBytes || !within_cublas_create()) return nullptr;
  const std::optional<Address> address = session->deferred.reserve(size);
  if (!address) return nullptr;
  return {pointer_to(*address), [session](void* block) {
            session->channel.quietly([&] { session->deferred.free(address_of(block)); });
          }};
}

}  // namespace ctxbroker::cuda
