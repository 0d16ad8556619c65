#include "broker/collectives/remote/fabric/nccl_library.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <sstream>

#include "broker/base/log.hpp"
#include "util/setting.hpp"

namespace ctxbroker::broker::remote {
namespace {

using ipc::Code;
using ipc::Failure;

void* find(void* library, const char* name) {
  if (void* const function = dlsym(library, name)) return function;
  throw Failure(Code::kNotFound, "one lacks ", name, ", so it is not NCCL 2.14 or later");
}

NcclLibrary open_library(const std::string& path) {
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw Failure(Code::kNotFound, ipc::printable(dlerror()));
  if (dlsym(library, "ctxbroker_drop_in_nccl") != nullptr) {
    throw Failure(Code::kNotFound, ipc::printable(path), " is ctxbroker's own");
  }
  NcclLibrary nccl;
#define CTXBROKER_LOAD(name) \
  nccl.name = reinterpret_cast<decltype(nccl.name)>(find(library, #name));
  CTXBROKER_NCCL_FUNCTIONS(CTXBROKER_LOAD)
  int version = 0;
  nccl.ncclGetVersion(&version);
  log(Severity::kInfo, "uses NCCL ", version, " from ", ipc::printable(path));
  return nccl;
}

NcclLibrary open_first(const std::string& libraries) {
  std::istringstream lines(libraries);
  std::string reasons;
  for (std::string path; std::getline(lines, path);) {
    if (path == "libnccl.so.2") path = util::setting("CTXBROKER_NCCL", "libnccl.so.2");
    try {
      return open_library(path);
    } catch (const Failure& failure) {
      reasons += ipc::text(reasons.empty() ? "" : "; ", failure.what());
    }
  }
  throw Failure(Code::kNotFound, "ranks on several brokers need NVIDIA's NCCL (", reasons,
                "); install it, or set CTXBROKER_NCCL to its libnccl.so.2");
}

}  // namespace

const NcclLibrary& load_nccl(const std::string& libraries) {
  static const NcclLibrary nccl = open_first(libraries);
  return nccl;
}

}  // namespace ctxbroker::broker::remote
