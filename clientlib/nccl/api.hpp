// The functions behind libnccl.so.2. Each has the type, and keeps the contract, that nccl.h gives.
#pragma once

#include <nccl.h>

#include "clientlib/nccl/newer_api.hpp"

namespace ctxbroker::nccl {

#define SERVED(symbol, function) decltype(symbol) function;  // NOLINT(bugprone-macro-parentheses)
#define JOINS SERVED
#define REFUSED(symbol)
#include "clientlib/nccl/api_table.inc"
#undef SERVED
#undef JOINS
#undef REFUSED

}  // namespace ctxbroker::nccl
