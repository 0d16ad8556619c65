// What the kernels should compute, written the slow and obvious way. Shares no code with them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/collective.hpp"

namespace ctxbroker::kernels::test {

using Memory = std::vector<std::uint8_t>;

[[nodiscard]] std::size_t size_of(Element element);
[[nodiscard]] bool is_float(Element element);

/// The bits of the floating-point `element` that is nearest to `value`.
[[nodiscard]] std::uint64_t encode(Element element, double value);

/// `before` as the work leaves it. Addresses are offsets into it.
[[nodiscard]] Memory expected_after(const Collective& collective, const Memory& before);
[[nodiscard]] Memory expected_after(const Fill& fill, const Memory& before);
[[nodiscard]] Memory expected_after(const BoxCopy& box, const Memory& before);

}  // namespace ctxbroker::kernels::test
