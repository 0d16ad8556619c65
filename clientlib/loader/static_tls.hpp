// Keeps programs starting whose libraries need much static thread-local storage, as jemalloc and
// ThreadSanitizer do. With an audit library, glibc fixes the size of that storage before it has
// seen the program's libraries, and they must fit in a reserve of under 2 KiB (glibc's bug 31991).
#pragma once

namespace ctxbroker::loader {

/// Counts a library that the program starts with. Where the reserve is too small, this executes the
/// program again with a larger one, and returns only if that fails. No code of the program may
/// have run yet. `arguments` are those of main().
void make_room_for_tls(const char* library_path, char** arguments);

/// Takes what make_room_for_tls() has added out of the environment, so that no child inherits it.
void forget_tls_room();

}  // namespace ctxbroker::loader
