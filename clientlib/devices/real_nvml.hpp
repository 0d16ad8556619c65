// Calls of NVIDIA's own NVML, and its codes.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "clientlib/devices/job_view.hpp"

namespace ctxbroker::devices::nvml {

constexpr int kSuccess = 0;
constexpr int kInvalidArgument = 2;
constexpr int kInsufficientSize = 7;
constexpr int kDriverNotLoaded = 9;
constexpr int kFunctionNotFound = 13;
constexpr int kUnknown = 999;

/// Gives a function that fails if NVML or that call is missing.
[[nodiscard]] void* real(const char* name);

/// Throws the code of a call that fails.
struct Refused {
  int code;
};

template <class... Arguments>
void call(const char* name, Arguments... arguments) {
  const int code = reinterpret_cast<int (*)(Arguments...)>(real(name))(arguments...);
  if (code != kSuccess) throw Refused{code};
}

template <class Body>
int guarded(const void* result, const Body& body) noexcept {
  try {
    if (result == nullptr) return kInvalidArgument;
    body();
    return kSuccess;
  } catch (const Refused& refused) {
    return refused.code;
  } catch (const std::out_of_range&) {
    return kInvalidArgument;
  } catch (const std::exception&) {
    return kUnknown;
  }
}

[[nodiscard]] std::string uuid_of(void* gpu);
/// Those with a context of their own.
[[nodiscard]] std::vector<GpuProcess> compute_processes(void* gpu);

}  // namespace ctxbroker::devices::nvml
