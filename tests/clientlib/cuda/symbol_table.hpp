// The drop-in's table of symbols, as data.
#pragma once

#include <dlfcn.h>

#include <span>
#include <string>

namespace ctxbroker::test {

struct TableRow {
  const char* symbol;
  int version;       ///< 0 if cuGetProcAddress does not know it.
  const char* twin;  ///< "PLAIN", "PTSZ" or "PTDS".

  /// The name that cuGetProcAddress takes.
  [[nodiscard]] std::string base_name() const {
    const std::string name = symbol;
    return name.substr(0, name.find("_v"));
  }
  [[nodiscard]] std::string per_thread_symbol() const {
    const std::string kind = twin;
    return std::string(symbol) + (kind == "PTSZ" ? "_ptsz" : kind == "PTDS" ? "_ptds" : "");
  }
};

[[nodiscard]] inline std::span<const TableRow> symbol_table() {
  static constexpr TableRow kRows[] = {
#define FAMILY(title)
#define SERVED(symbol, version, twin) {#symbol, version, #twin},
#define REFUSED(symbol, version, twin) {#symbol, version, #twin},
#include "clientlib/cuda/base/api_table.inc"
  };
  return kRows;
}

/// The function to which the drop-in's stub for `symbol` jumps, and which its cuGetProcAddress
/// gives. Null if the client library is not loaded.
[[nodiscard]] inline void* behind_stub(const std::string& symbol) {
  void* const library = dlopen("libctxbroker.so.0", RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) return nullptr;
  const auto entry =
      reinterpret_cast<void* (*)(const char*)>(dlsym(library, "ctxbroker_cuda_entry"));
  return entry(symbol.c_str());
}

}  // namespace ctxbroker::test
