// What ctxbroker-bench prints on stdout. docs/benchmarks.md lists the JSON fields.
#pragma once

#include "tools/bench/collectives.hpp"
#include "tools/bench/latency.hpp"
#include "tools/bench/memory.hpp"

namespace ctxbroker::bench {

void print_table(const MemoryResult& result);
void print_json(const MemoryResult& result);

void print_table(const LatencyResult& result);
void print_json(const LatencyResult& result);

void print_table(const CollectivesResult& result);
void print_json(const CollectivesResult& result);

}  // namespace ctxbroker::bench
