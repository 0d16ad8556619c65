// What host builds of kernels print and assert.
#pragma once

#include <functional>
#include <string_view>

#include "broker/driver/driver.hpp"

namespace ctxbroker::broker::host {

/// An output drops what is printed while it holds this much.
inline constexpr std::size_t kMaxPrintedBytes = 8 << 20;

/// Gives the addresses of the calling thread's blockIdx and threadIdx.
using FindIndices = void (*)(const void** block, const void** thread);

[[nodiscard]] std::unique_ptr<KernelOutput> make_output();

/// What a host build is to call in the place of this function of the C library, or null.
[[nodiscard]] void* output_replacement(std::string_view name);

/// Runs a kernel within a task of a queue. If one of its asserts fails, this steps aside until
/// `output` is released, and abandons the kernel. `output` is from make_output(), or null for the C
/// library's behaviour.
void run_with_output(KernelOutput* output, FindIndices find_indices,
                     const std::function<void()>& kernel);

}  // namespace ctxbroker::broker::host
