#pragma once

#define CTXBROKER_API __attribute__((visibility("default")))

namespace ctxbroker::detail {
struct Access;  // The library's way into the private parts of the public classes.
}  // namespace ctxbroker::detail
