#pragma once

#include <string>

#include "ipc/base/bytes.hpp"

namespace ctxbroker::broker::cuda {

/// A larger width or precision of a number counts as this.
inline constexpr int kMaxPrintWidth = 4096;

/// Appends the text of one call of printf, from what kernels::encode_print() has emitted. Any other
/// bytes are safe too. A conversion that printf does not know stays as it is. It stops once `text`
/// has `limit` bytes.
void format_print(ipc::Bytes record, std::string& text, std::size_t limit);

}  // namespace ctxbroker::broker::cuda
