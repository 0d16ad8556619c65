// ctxbroker-train: its command line. docs/training.md is the manual.
#include <ctxbroker/communicator.hpp>
#include <limits>

#include "tools/common/command_line.hpp"
#include "tools/common/run_tool.hpp"
#include "tools/train/report.hpp"
#include "tools/train/training.hpp"

namespace ctxbroker::train {
namespace {

void run_command(int argc, const char* const* argv) {
  using std::to_string;
  using tools::add_number;
  Job job;
  bool json = false;

  CLI::App app(
      "Trains a byte-level language model, data-parallel, in worker processes that share one GPU\n"
      "and hold no CUDA context.",
      "ctxbroker-train");
  app.footer("Example:\n  ctxbroker-train README.md --ranks 8");
  app.add_option("TEXT_FILE", job.text_file, "The text to learn; any bytes will do")
      ->type_name("")
      ->required();
  add_number(app, "--ranks", job.ranks, 1, Communicator::kMaxRanks,
             "Worker processes, up to " + to_string(Communicator::kMaxRanks))
      ->required();
  add_number(app, "--brokers", job.brokers, 1, Communicator::kMaxRanks,
             "Spread the ranks over this many GPUs, or brokers on one GPU (default: 1)");
  add_number(app, "--steps", job.steps, 1, Job::kMaxSteps,
             "Optimizer steps (default: " + to_string(job.steps) + ")");
  add_number(app, "--batch", job.batch, 1, Job::kMaxBatch,
             "Windows of text in a step, over all ranks (default: " + to_string(job.batch) + ")");
  add_number(app, "--seed", job.seed, 0, std::numeric_limits<std::uint64_t>::max(),
             "Fixes the first parameters and the batches (default: " + to_string(job.seed) + ")");
  tools::add_common_options(app, job.session, json);
  if (!tools::parse(app, argc, argv)) return;

  if (json) {
    print_json(train(job, [](const Run&) {}));
  } else {
    print_summary(train(job, print_progress));
  }
}

}  // namespace
}  // namespace ctxbroker::train

int main(int argc, char** argv) {
  return ctxbroker::tools::run_tool([&] { ctxbroker::train::run_command(argc, argv); });
}
