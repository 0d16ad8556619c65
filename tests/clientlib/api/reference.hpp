// Reductions as <ctxbroker/communicator.hpp> describes them. Shares no code with the kernels.
#pragma once

#include <cstddef>
#include <ctxbroker/communicator.hpp>
#include <random>
#include <vector>

namespace ctxbroker::test {

/// Elements for which the result of `op` is specified. Floats are below 2 in size and not zero, so
/// that a few of them overflow no type; integers take any value, except for an average.
[[nodiscard]] std::vector<std::byte> random_elements(DType dtype, ReduceOp op, std::size_t count,
                                                     std::mt19937_64& random);

[[nodiscard]] std::vector<std::byte> reduced(DType dtype, ReduceOp op,
                                             const std::vector<std::vector<std::byte>>& inputs);

}  // namespace ctxbroker::test
