// Programs open a drop-in by either of its names. Both must lead to one copy, and that must work.
#include <dlfcn.h>

#include <cstdio>
#include <string>

namespace {

void* find(const std::string& library, const char* symbol) {
  void* const handle = dlopen(library.c_str(), RTLD_NOW);
  return handle != nullptr ? dlsym(handle, symbol) : nullptr;
}

bool is_one_copy(const std::string& library, const char* version, const char* symbol) {
  void* const plain = find(library, symbol);
  if (plain != nullptr && plain == find(library + version, symbol)) return true;
  std::fprintf(stderr, "%s does not lead to %s%s\n", library.c_str(), library.c_str(), version);
  return false;
}

}  // namespace

int main() {
  if (!is_one_copy("libcuda.so", ".1", "cuInit") ||
      !is_one_copy("libnccl.so", ".2", "ncclAllReduce") ||
      !is_one_copy("libnvidia-ml.so", ".1", "nvmlInit_v2")) {
    return 1;
  }
  return reinterpret_cast<int (*)(unsigned)>(find("libcuda.so", "cuInit"))(0);
}
