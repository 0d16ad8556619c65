// libctxbroker-loader.so.0, which LD_AUDIT names. The dynamic loader calls these functions, under
// its lock, in every process of a job; see rtld-audit(7). The library has a C library of its own,
// whose locale tables only the first thread has. So nothing here may use <cctype> or iostreams.
#include <link.h>

#include "clientlib/loader/own_files.hpp"
#include "clientlib/loader/paths.hpp"
#include "clientlib/loader/static_tls.hpp"
#include "clientlib/loader/substitution.hpp"

namespace loader = ctxbroker::loader;

namespace {

/// Those of main(), until the libraries that the program starts with are loaded.
char** starting_arguments = nullptr;

[[gnu::constructor]] void keep_arguments(int /*count*/, char** arguments) {
  starting_arguments = arguments;
}

}  // namespace

#pragma GCC visibility push(default)

unsigned la_version(unsigned version) {
  // Version 2 came with glibc 2.35. Before that, any audit library slows every call between
  // libraries, and 0 has the loader ignore this one.
  constexpr unsigned kVersion = 2;
  if (version < kVersion) return 0;
  loader::locate_own_files();
  return kVersion;
}

char* la_objsearch(const char* name, uintptr_t* cookie, unsigned flag) {
  // Not for the later candidates: the loader would open the substitute under the candidate's name.
  if (flag != LA_SER_ORIG) return const_cast<char*>(name);
  auto path = loader::substitute(*reinterpret_cast<link_map*>(*cookie), name);
  if (!path) return const_cast<char*>(name);
  static auto& answer = *new std::string;  // The loader copies it before it asks again.
  answer = std::move(*path);
  return answer.data();
}

unsigned la_objopen(link_map* map, Lmid_t space, uintptr_t* /*cookie*/) {
  if (starting_arguments != nullptr && space == LM_ID_BASE && loader::has_folder(map->l_name)) {
    loader::make_room_for_tls(map->l_name, starting_arguments);
  }
  return 0;  // No audit of its symbols, so calls cost what they always do.
}

void la_activity(uintptr_t* cookie, unsigned flag) {
  // The cookie is the first object of a namespace, and only the program has no name.
  if (starting_arguments == nullptr || flag != LA_ACT_CONSISTENT ||
      *reinterpret_cast<link_map*>(*cookie)->l_name != '\0') {
    return;
  }
  starting_arguments = nullptr;
  loader::forget_tls_room();
}

#pragma GCC visibility pop
