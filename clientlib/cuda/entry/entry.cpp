// The way in: from a symbol's name to a function that no exception leaves.
#include <dlfcn.h>

#include <map>

#include "clientlib/cuda/base/failures.hpp"
#include "clientlib/cuda/context/stream.hpp"
#include "clientlib/cuda/devices/gpus.hpp"
#include "clientlib/cuda/entry/export_tables.hpp"

namespace ctxbroker::cuda {
namespace {

constexpr bool works_before_init(std::string_view name) {
  return name == "cuInit" || name == "cuDriverGetVersion" || name.starts_with("cuGet") ||
         name.starts_with("cuLogs");
}

template <std::size_t N>
struct Name {
  // NOLINTNEXTLINE(google-explicit-constructor, modernize-avoid-c-arrays): for a string literal.
  constexpr Name(const char (&name)[N]) { std::copy_n(name, N, text.begin()); }
  std::array<char, N> text{};
};

template <Name kName, auto kFunction>
struct Entry;

template <Name kName, class... Arguments, CUresult (*kFunction)(Arguments...)>
struct Entry<kName, kFunction> {
  static CUresult plain(Arguments... arguments) noexcept {
    constexpr bool kAlways = works_before_init(kName.text.data());
    if (!kAlways && !started()) return CUDA_ERROR_NOT_INITIALIZED;
    try {
      return kFunction(arguments...);
    } catch (...) {
      return report_failure(kName.text.data());
    }
  }

  static CUresult per_thread(Arguments... arguments) noexcept {
    null_means_per_thread = true;
    const CUresult result = plain(arguments...);
    null_means_per_thread = false;
    return result;
  }
};

CUresult refused(const char* name) noexcept {
  try {
    refuse(name);
  } catch (...) {
    return report_failure(name);
  }
}

template <Name kName, bool kTwin = false>
CUresult refusal() noexcept {
  return refused(kName.text.data());
}

struct Symbol {
  std::string_view name;
  int version;
  void* plain;
  void* per_thread;  // Null if it has no such twin.

  /// The name that cuGetProcAddress takes.
  [[nodiscard]] std::string_view family() const { return name.substr(0, name.find('_')); }
};

std::span<const Symbol> symbols() {
#define PLAIN(function) nullptr
#define PTSZ(function) reinterpret_cast<void*>(function)
#define PTDS PTSZ
#define FAMILY(title)
#define SERVED(symbol, version, TWIN)                       \
  {#symbol, version, PTSZ((Entry<#symbol, symbol>::plain)), \
   TWIN((Entry<#symbol, symbol>::per_thread))},
#define REFUSED(symbol, version, TWIN) \
  {#symbol, version, PTSZ(refusal<#symbol>), TWIN((refusal<#symbol, true>))},
  static const Symbol table[] = {
  // NOLINT(modernize-avoid-c-arrays)
#include "clientlib/cuda/base/api_table.inc"
  };
  return table;
}

const std::multimap<std::string_view, const Symbol*>& families() {
  static const auto& index = *new auto([] {
    std::multimap<std::string_view, const Symbol*> made;
    for (const Symbol& symbol : symbols()) made.emplace(symbol.family(), &symbol);
    return made;
  }());
  return index;
}

void* find_entry(std::string_view name) {
  const bool twin = name.ends_with("_ptsz") || name.ends_with("_ptds");
  if (twin) name.remove_suffix(5);
  const auto [first, last] = families().equal_range(name.substr(0, name.find('_')));
  for (auto next = first; next != last; ++next) {
    if (next->second->name == name) return twin ? next->second->per_thread : next->second->plain;
  }
  return nullptr;
}

/// A function that refuses a call that only a newer driver has.
void* refusal_for(const std::string& name) {
  constexpr std::size_t kSlots = 512;
  struct Names {
    std::mutex mutex;
    std::array<std::string, kSlots> text;
  };
  static constexpr auto kRefusals = []<std::size_t... kSlot>(std::index_sequence<kSlot...>) {
    return std::array<CUresult (*)(), kSlots>{
        +[] { return refused(forever<Names>().text[kSlot].c_str()); }...};
  }
  (std::make_index_sequence<kSlots>());
  Names& names = forever<Names>();
  const std::lock_guard lock(names.mutex);
  const auto slot = std::ranges::find_if(
      names.text, [&](const std::string& taken) { return taken.empty() || taken == name; });
  if (slot == names.text.end()) return reinterpret_cast<void*>(refusal<"a call of a newer driver">);
  if (slot->empty()) *slot = name;
  return reinterpret_cast<void*>(kRefusals[slot - names.text.begin()]);
}

CUdriverProcAddressQueryResult look_up(std::string_view family, int version, bool per_thread,
                                       void*& function) {
  const auto [first, last] = families().equal_range(family);
  const Symbol* best = nullptr;
  for (auto next = first; next != last; ++next) {
    const Symbol* const symbol = next->second;
    // Version 0 marks a symbol that is exported, but that no look-up finds.
    if (symbol->version != 0 && symbol->version <= version &&
        (best == nullptr || symbol->version > best->version))
      best = symbol;
  }
  function = best == nullptr                             ? nullptr
             : per_thread && best->per_thread != nullptr ? best->per_thread
                                                         : best->plain;
  if (best != nullptr) return CU_GET_PROC_ADDRESS_SUCCESS;
  return first == last ? CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND
                       : CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
}

/// The table answers for the versions that both it and the driver know.
int newest_version_in_table() {
  static const int newest = [] {
    int version = 0;
    cuda::cuDriverGetVersion(&version);
    return std::min(version, kNewestKnownVersion);
  }();
  return newest;
}

CUresult find_function(const char* name, void** entry, int version, cuuint64_t flags,
                       CUdriverProcAddressQueryResult* status) {
  require(name != nullptr && entry != nullptr, "a pointer argument is null");
  const bool per_thread = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
  const bool in_table = version <= 13000 || version <= newest_version_in_table();
  if (on_host() || in_table) {
    require(in_table && flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM,
            "a bad version or flag");
    give_if_wanted(status, look_up(name, version, per_thread, *entry));
    if (*entry != nullptr || on_host()) return kOk;
  }
  void* theirs = nullptr;
  const CUresult result =
      CTXBROKER_NVIDIA(cuGetProcAddress_v2)(name, &theirs, version, flags, status);
  *entry = nullptr;
  if (theirs == nullptr) return result;
  Dl_info found{};
  const std::string symbol =
      dladdr(theirs, &found) != 0 && found.dli_saddr == theirs ? found.dli_sname : name;
  *entry = found.dli_saddr == theirs ? find_entry(symbol) : nullptr;
  if (*entry == nullptr) *entry = refusal_for(symbol);
  return result;
}

}  // namespace

CUresult cuGetProcAddress_v2(const char* name, void** entry, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
  note_cuda_12_caller();
  return find_function(name, entry, version, flags, status);
}

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags) {
  const CUresult result = find_function(name, function, version, flags, nullptr);
  if (result != kOk) return result;
  if (*function != nullptr && std::string_view(name) == "cuGetExportTable") {
    *function = reinterpret_cast<void*>(Entry<"cuGetExportTable", export_table_for_cuda_11>::plain);
  }
  return *function == nullptr ? CUDA_ERROR_NOT_FOUND : kOk;
}

}  // namespace ctxbroker::cuda

extern "C" [[gnu::visibility("default")]] void* ctxbroker_cuda_entry(const char* symbol) {
  return ctxbroker::cuda::find_entry(symbol);
}
