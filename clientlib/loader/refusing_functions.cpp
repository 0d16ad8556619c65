#include "clientlib/loader/refusing_functions.hpp"

#include <dlfcn.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <utility>

#include "clientlib/loader/own_files.hpp"

namespace ctxbroker::loader {
namespace {

struct Call {
  const char* name;  ///< Null while the slot is free. Never freed.
  int code;
};

constexpr std::size_t kSlots = 1024;
/// The last slots are for the calls that have no room, by their code.
constexpr std::size_t kNamedSlots = 1000;

// A slot is written once, before the dynamic loader hands its function to any thread.
std::array<Call, kSlots> calls;

/// This library has a namespace of its own, and the sessions are in the program's.
void* open_client_library() {
  if (void* const loaded = dlmopen(LM_ID_BASE, "libctxbroker.so.0", RTLD_NOW | RTLD_NOLOAD)) {
    return loaded;
  }
  return dlmopen(LM_ID_BASE, own_file("../libctxbroker.so.0").c_str(), RTLD_NOW);
}

[[gnu::noinline]] int refuse(const Call& call) {
  void* const library = open_client_library();
  if (void* const report =
          library != nullptr ? dlsym(library, "ctxbroker_refusal_entry") : nullptr) {
    reinterpret_cast<void (*)(const char*)>(report)(call.name);
  } else {
    std::fprintf(stderr, "ctxbroker: %s is not supported\n", call.name);
  }
  return call.code;
}

template <std::size_t kSlot>
int refuse_slot() {
  return refuse(calls[kSlot]);
}

template <std::size_t... kSlot>
constexpr std::array<RefusingFunction, kSlots> make_functions(std::index_sequence<kSlot...>) {
  return {refuse_slot<kSlot>...};
}

}  // namespace

RefusingFunction refusing_function(std::string_view name, int code) {
  static constexpr auto kFunctions = make_functions(std::make_index_sequence<kSlots>());
  for (std::size_t slot = 0; slot < kSlots; ++slot) {
    if (slot == kNamedSlots) name = "a call of a newer library";
    Call& call = calls[slot];
    if (call.name == nullptr) call = {strndup(name.data(), name.size()), code};
    if (call.name != nullptr && call.name == name && call.code == code) return kFunctions[slot];
  }
  return kFunctions.back();
}

}  // namespace ctxbroker::loader
