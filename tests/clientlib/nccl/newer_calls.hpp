// What a program built against nccl.h 2.32 passes and calls, for tests that may build against 2.28.
// The layouts are written out here, and not shared with the library, so that they check it.
#pragma once

#include <dlfcn.h>

#include <array>
#include <climits>
#include <cstdint>

#include "tests/clientlib/nccl/program.hpp"

namespace ctxbroker::test {

inline constexpr unsigned kMagic = 0xcafebeef;
inline constexpr unsigned kNewVersion = 23203;

/// Calls libnccl.so.2's function `name`. The arguments must have its parameters' sizes.
template <class Result = ncclResult_t, class... Arguments>
Result call(const char* name, Arguments... arguments) {
  void* const function = dlsym(RTLD_DEFAULT, name);
  if (function == nullptr) throw std::runtime_error(std::string(name) + " is not exported");
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

/// ncclConfig_t.
struct NewConfig {
  std::size_t size = sizeof(NewConfig);
  unsigned magic = kMagic, version = kNewVersion;
  int blocking = INT_MIN, cluster_size = INT_MIN, min_ctas = INT_MIN, max_ctas = INT_MIN;
  const char* net_name = nullptr;
  int split_share = INT_MIN, traffic_class = INT_MIN;
  const char* name = "0";
  std::array<int, 15> later{INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN,
                            INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN};

  ncclConfig_t* get() { return reinterpret_cast<ncclConfig_t*>(this); }
};
static_assert(sizeof(NewConfig) == 120);

/// ncclCollConfig_t.
struct CollConfig {
  std::size_t size = sizeof(CollConfig);
  unsigned magic = kMagic, version = kNewVersion;
  void* extensions = nullptr;
  int min_ctas = INT_MIN, max_ctas = 8, nvls_ctas = INT_MIN, cluster_size = INT_MIN;
  const char* algorithms = nullptr;
  int force_algorithms = 1, cta_policy = INT_MIN;
  std::uint64_t profiler_tag = 7;
  CUevent launch_event = nullptr;
};
static_assert(sizeof(CollConfig) == 72);

}  // namespace ctxbroker::test
