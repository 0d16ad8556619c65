// A library that needs more static thread-local storage than glibc keeps spare, as jemalloc does.
#include <array>

[[gnu::tls_model("initial-exec")]] thread_local std::array<char, 20000> storage;

extern "C" [[gnu::visibility("default")]] char* large_tls() { return storage.data(); }
