#include "tests/clientlib/cuda/trace/trace.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>

namespace ctxbroker::test {
namespace {

void* library = nullptr;
std::string unit;
std::size_t steps = 0;

}  // namespace

void open_driver(const char* path) {
  library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw std::runtime_error(dlerror());
}

void* find_symbol(const char* name) { return dlsym(library, name); }

void* require_symbol(const char* name) {
  void* const symbol = find_symbol(name);
  if (symbol == nullptr) throw std::runtime_error(std::string("the driver lacks ") + name);
  return symbol;
}

std::string name_of(CUresult code) {
  const char* name = nullptr;
  if (CU(cuGetErrorName)(code, &name) != CUDA_SUCCESS) return "code " + std::to_string(code);
  const std::string whole = name;
  return whole.substr(std::string(code == CUDA_SUCCESS ? "CUDA_" : "CUDA_ERROR_").size());
}

void begin_unit(const std::string& name) {
  unit = name;
  steps = 0;
}

std::string trace(const Step& step, const std::function<std::string()>& run) {
  std::printf("%s\t%s\t%s\t%s\t%s\t", unit.c_str(), step.call.c_str(), step.words.c_str(),
              step.detail.c_str(), step.model.c_str());
  std::fflush(stdout);
  alarm(on_gpu() ? 15 : 60);  // A step may start the broker, and CI machines are slow.
  std::string result = run();
  std::printf("%s\n", result.c_str());
  ++steps;
  return result;
}

bool trace_code(const Step& step, const std::function<CUresult()>& call) {
  return trace(step, [&] { return name_of(call()); }) == "SUCCESS";
}

void must(const char* name, const char* words, const std::function<CUresult()>& call) {
  if (!trace_code({name, words}, call)) throw Abandoned(unit + ": " + name + " failed");
}

std::size_t steps_traced() { return steps; }

}  // namespace ctxbroker::test
