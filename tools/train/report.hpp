// What ctxbroker-train prints on stdout.
#pragma once

#include "tools/train/training.hpp"

namespace ctxbroker::train {

/// Prints a heading before the first step, and then about ten of the steps.
void print_progress(const Run& run);

/// Prints the sample, the checksum and the memory in use of a finished run.
void print_summary(const Run& run);

/// Prints a finished run as one line of JSON. docs/training.md lists the fields.
void print_json(const Run& run);

}  // namespace ctxbroker::train
