#include "clientlib/cuda/memory/cublas_pool.hpp"

#include <dlfcn.h>
#include <link.h>
#include <unwind.h>

#include <map>

#include "clientlib/cuda/context/context.hpp"
#include "util/setting.hpp"

namespace ctxbroker::cuda {
namespace {

constexpr std::uint64_t kLeastPoolBytes = 4 << 20;

/// The name of the loaded file that holds `address`, which is empty for the program's own.
std::optional<std::string> file_holding(std::uintptr_t address) {
  struct Search {
    std::uintptr_t address;
    const char* name = nullptr;
  } search{address};
  dl_iterate_phdr(
      [](dl_phdr_info* file, std::size_t, void* data) {
        Search& state = *static_cast<Search*>(data);
        for (const ElfW(Phdr) & part : std::span(file->dlpi_phdr, file->dlpi_phnum)) {
          if (part.p_type == PT_LOAD &&
              state.address - file->dlpi_addr - part.p_vaddr < part.p_memsz)
            state.name = file->dlpi_name;
        }
        return state.name != nullptr ? 1 : 0;
      },
      &search);
  return search.name != nullptr ? std::optional<std::string>(search.name) : std::nullopt;
}

/// Not with dladdr, which searches the symbols one by one: milliseconds in PyTorch's libraries.
bool is_cublas_create(std::uintptr_t function) {
  auto& known = per_thread<std::map<std::uintptr_t, bool>>();
  const auto [entry, is_new] = known.try_emplace(function, false);
  const std::optional<std::string> file = is_new ? file_holding(function) : std::nullopt;
  if (void* const library = file ? dlopen(file->c_str(), RTLD_LAZY | RTLD_NOLOAD) : nullptr) {
    entry->second = address_of(dlsym(library, "cublasCreate_v2")) == function;
    dlclose(library);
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
