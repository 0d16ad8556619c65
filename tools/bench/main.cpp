// ctxbroker-bench: its command line. docs/benchmarks.md is the manual.
#include <ctxbroker/communicator.hpp>

#include "tools/bench/collectives.hpp"
#include "tools/bench/memory.hpp"
#include "tools/bench/report.hpp"
#include "tools/common/command_line.hpp"
#include "tools/common/run_tool.hpp"

namespace ctxbroker::bench {
namespace {

using std::to_string;
using tools::add_number;

template <class Result>
void print(const Result& result, bool json) {
  if (json) {
    print_json(result);
  } else {
    print_table(result);
  }
}

const CLI::App& add_memory(CLI::App& app, MemoryOptions& options, bool& json) {
  CLI::App& command = *app.add_subcommand(
      "memory", "GPU memory of workers with their own contexts, and on the broker");
  command.footer("Example:\n  ctxbroker-bench memory --workers 8");
  add_number(command, "--workers", options.workers, 1, MemoryOptions::kMaxWorkers,
             "Worker processes of each kind (default: " + to_string(options.workers) + ")");
  tools::add_common_options(command, options.session, json);
  return command;
}

const CLI::App& add_collectives(CLI::App& app, CollectivesOptions& options, bool& json) {
  CLI::App& command = *app.add_subcommand(
      "collectives", "Time of each collective, and of a device copy of the same bytes");
  command.footer("Example:\n  ctxbroker-bench collectives --ranks 8 --bytes 1MiB --bytes 64MiB");
  add_number(command, "--ranks", options.ranks, 2, Communicator::kMaxRanks,
             "Worker processes (default: " + to_string(options.ranks) + ")");
  const auto store_sizes = [&options](const std::vector<std::string>& sizes) {
    options.sizes.clear();
    for (const std::string& size : sizes) {
      options.sizes.push_back(tools::parse_size("--bytes", size));
    }
  };
  command
      .add_option_function<std::vector<std::string>>(
          "--bytes", store_sizes, "Each rank's tensor; may be repeated (default: 4KiB and 25MiB)")
      ->type_name("SIZE");
  add_number(command, "--repeats", options.repeats, 1, 1000,
             "Timed repeats, after one to warm up (default: " + to_string(options.repeats) + ")");
  add_number(command, "--iterations", options.iterations, 1, 1'000'000,
             "Back-to-back operations in a repeat (default: 3 to 500, by size)");
  tools::add_common_options(command, options.session, json);
  return command;
}

void run_collectives(const CollectivesOptions& options, bool json) {
  const CollectivesResult result = measure_collectives(options);
  print(result, json);
  for (const CollectiveResult& row : result.results) {
    if (row.correct) continue;
    throw std::runtime_error(row.operation + " of " + tools::format_size(row.bytes) +
                             " gave a wrong result; please report this as a bug");
  }
}

void run_command(int argc, const char* const* argv) {
  MemoryOptions memory_options;
  CollectivesOptions collectives_options;
  bool json = false;

  CLI::App app("Measures ctxbroker, on a broker of its own.", "ctxbroker-bench");
  app.footer("Examples:\n  ctxbroker-bench memory\n  ctxbroker-bench collectives --help");
  app.set_version_flag("--version", "ctxbroker-bench " CTXBROKER_VERSION);
  app.require_subcommand(0, 1);
  const CLI::App& memory = add_memory(app, memory_options, json);
  const CLI::App& collectives = add_collectives(app, collectives_options, json);
  if (!tools::parse(app, argc, argv)) return;

  if (memory.parsed()) {
    print(measure_memory(memory_options), json);
  } else if (collectives.parsed()) {
    run_collectives(collectives_options, json);
  } else {
    throw std::invalid_argument("name a benchmark: memory or collectives");
  }
}

}  // namespace
}  // namespace ctxbroker::bench

int main(int argc, char** argv) {
  return ctxbroker::tools::run_tool([&] { ctxbroker::bench::run_command(argc, argv); });
}
