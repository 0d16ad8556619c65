// Calls a libcuda that is chosen at run time, and prints what it answers.
//
// A trace has one line for each step, with these fields between tabs: unit, call, words, detail,
// model, result. None holds an address or a time, and all but the result are the same for every
// driver. They are printed before the call is made, so a crash leaves the culprit's name behind.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <functional>
#include <set>
#include <stdexcept>
#include <string>

#include "tests/clientlib/cuda/common.hpp"

#define SPELLING(name) #name
/// The loaded driver's version of a function of cuda.h.
#define CU(function) \
  reinterpret_cast<decltype(&(function))>(::ctxbroker::test::require_symbol(SPELLING(function)))
/// Traces a call that must succeed for the unit to go on.
#define MUST(function, ...) \
  ::ctxbroker::test::must(#function, #__VA_ARGS__, [&] { return CU(function)(__VA_ARGS__); })

namespace ctxbroker::test {

struct Step {
  std::string call;
  std::string words;   ///< The arguments without numbers, so that like mismatches fall together.
  std::string detail;  ///< What it takes to find or repeat this very call.
  /// The right result. "ERROR" stands for any failure, and "ANY" for whatever NVIDIA's driver says.
  std::string model = "SUCCESS";
};

/// Thrown when the rest of a unit would be meaningless or unsafe.
struct Abandoned : std::runtime_error {
  using runtime_error::runtime_error;
};

void open_driver(const char* path);
/// Null if the driver does not export it.
[[nodiscard]] void* find_symbol(const char* name);
[[nodiscard]] void* require_symbol(const char* name);

/// Such as "SUCCESS" or "INVALID_VALUE".
[[nodiscard]] std::string name_of(CUresult code);

/// Traces are compared unit by unit, so one that goes wrong spoils no other.
void begin_unit(const std::string& name);
/// Prints the step, with what `run` returns as its result. A step that hangs ends the process.
std::string trace(const Step& step, const std::function<std::string()>& run);
/// Returns whether the call succeeded.
bool trace_code(const Step& step, const std::function<CUresult()>& call);
void must(const char* name, const char* words, const std::function<CUresult()>& call);
/// How many steps the unit has had.
[[nodiscard]] std::size_t steps_traced();

/// Leaves out the rows with these numbers.
void trace_edges(const std::set<std::size_t>& skipped);
void trace_sequence(unsigned seed);
void trace_exports();
void trace_lookups();

}  // namespace ctxbroker::test
