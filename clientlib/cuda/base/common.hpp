// What every part of the driver drop-in uses.
//
// Each served call is a function of this namespace with the driver's name and type. It may throw
// ipc::Failure; entry.cpp turns that into a code.
#pragma once

// Declares every version of each call under its own name, and renames none.
#define __CUDA_API_VERSION_INTERNAL  // NOLINT(readability-identifier-naming)
#include <cuda.h>

#include "clientlib/core/base/common.hpp"
#include "clientlib/cuda/base/newer_calls.hpp"

static_assert(CUDA_VERSION >= 13000, "ctxbroker needs the headers of CUDA 13.0 or later");

namespace ctxbroker::cuda {

using core::Address;
using core::address_of;
using core::pointer_to;
using ipc::Bytes;
using ipc::Code;
using ipc::Failure;

inline constexpr CUresult kOk = CUDA_SUCCESS;

#define FAMILY(title)
#define SERVED(symbol, version, twin) decltype(::symbol) symbol;
#define REFUSED(symbol, version, twin)
#include "clientlib/cuda/base/api_table.inc"

[[noreturn]] inline void fail(CUresult code, const char* cause) {
  throw Failure(static_cast<Code>(code), cause);
}

inline void require(bool holds, const char* cause, CUresult code = CUDA_ERROR_INVALID_VALUE) {
  if (!holds) fail(code, cause);
}

/// What a pointer argument points to.
template <class T>
T& at(T* pointer) {
  require(pointer != nullptr, "a pointer argument is null");
  return *pointer;
}

/// Stores a call's result.
template <class T, class Value>
CUresult give(T* result, const Value& value) {
  at(result) = static_cast<T>(value);
  return kOk;
}

/// Stores a result that the caller need not want.
template <class T, class Value>
void give_if_wanted(T* result, const Value& value) {
  if (result != nullptr) *result = static_cast<T>(value);
}

/// An array argument.
template <class T>
std::span<T> list(T* first, std::size_t count) {
  require(first != nullptr || count == 0, "an array argument is null");
  return {first, count};
}

/// For a served call with arguments that are not: says so once, and throws kNotSupported.
[[noreturn]] void refuse(std::string_view what);

/// Prints a line on standard error, unless it has been printed before.
void say_once(const std::string& line);

/// One for the life of the process, so that it works during exit too.
template <class T>
T& forever() {
  static T& object = *new T;
  return object;
}

}  // namespace ctxbroker::cuda
