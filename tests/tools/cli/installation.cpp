#include "tests/tools/cli/installation.hpp"

#include <cstdlib>

namespace ctxbroker::test {

Installation::Installation() {
  create_directories(root_ / "bin");
  std::filesystem::create_directories(drop_ins());
  for (const char* file : {"bin/ctxbroker", "bin/ctxbrokerd", "lib/libctxbroker.so.0"}) {
    copy_file(built(file), root_ / file);
  }
  add_drop_in("libcuda.so.1");

  setenv("CTXBROKER_BACKEND", "host", 1);
  for (const char* name : {"CUDA_VISIBLE_DEVICES", "CTXBROKER_HOST_GPUS", "LD_LIBRARY_PATH",
                           "LD_PRELOAD", "LD_AUDIT", "COLUMNS"}) {
    unsetenv(name);
  }
  // AddressSanitizer refuses to start after any preloaded library.
  const char* const options = std::getenv("ASAN_OPTIONS");
  const std::string inherited = options != nullptr ? options : "";
  setenv("ASAN_OPTIONS", (inherited + ":verify_asan_link_order=0").c_str(), 1);
}

void Installation::move_to(const std::string& name) {
  std::filesystem::rename(root_, folder() / name);
  root_ = folder() / name;
}

void Installation::add_drop_in(const std::string& name) const {
  copy_file(built("test-bin/libstand_in.so"), drop_ins() + '/' + name);
}

Words Installation::ctxbroker(Words arguments) const {
  arguments.insert(arguments.begin(), program());
  return arguments;
}

Words Installation::run_script(const std::string& script) const {
  return ctxbroker({"run", "--", "sh", "-c", script, program()});
}

}  // namespace ctxbroker::test
