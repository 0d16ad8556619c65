// call_by_name [LIBRARY FUNCTION]...: opens each library, calls the function on a new thread, and
// prints its result, or what is missing. A function whose name ends in "Version" gives that.
#include <dlfcn.h>

#include <cstdio>
#include <string_view>
#include <thread>

namespace {

void call(const char* library_name, const char* function_name) {
  void* const library = dlopen(library_name, RTLD_NOW);
  void* const function = library != nullptr ? dlsym(library, function_name) : nullptr;
  if (function == nullptr) {
    std::printf("no %s ", library == nullptr ? "library" : "function");
  } else if (std::string_view(function_name).ends_with("Version")) {
    int version = 0;
    reinterpret_cast<int (*)(int*)>(function)(&version);
    std::printf("%d ", version);
  } else {
    std::printf("%d ", reinterpret_cast<int (*)()>(function)());
  }
}

}  // namespace

int main(int count, char** words) {
  for (int index = 1; index + 1 < count; index += 2) {
    std::thread(call, words[index], words[index + 1]).join();
  }
}
