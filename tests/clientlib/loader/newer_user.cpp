// A program, or a library, that is linked to calls which ctxbroker lacks. Prints their results.
#include <cstdio>
#include <initializer_list>

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int ncclNewer(), cuNewer(), nvmlNewer(), cuvidCreateDecoder(), ncclGroupStart();
// NOLINTEND(readability-identifier-naming)

extern "C" [[gnu::visibility("default")]] int call_all() {
  for (const auto call : {ncclNewer, cuNewer, nvmlNewer, cuvidCreateDecoder, ncclGroupStart}) {
    std::printf("%d ", call());
  }
  return 0;
}

int main() { return call_all(); }
