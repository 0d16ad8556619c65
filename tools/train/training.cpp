#include "tools/train/training.hpp"

#include <stdexcept>

#include "tools/common/worker_group.hpp"
#include "tools/train/brokers.hpp"
#include "tools/train/text.hpp"

namespace ctxbroker::train {

Run train(const Job& job, const std::function<void(const Run&)>& progress) {
  const std::string text = read_text(job.text_file);
  if (job.batch < job.ranks) {
    const std::string ranks = std::to_string(job.ranks);
    throw std::invalid_argument("a batch of " + std::to_string(job.batch) +
                                " is smaller than the " + ranks + " ranks; give --batch " + ranks +
                                " or more, or use fewer ranks");
  }

  const std::vector<tools::ProbedBroker> brokers = start_brokers(job);
  const tools::ProbedBroker& broker = brokers.front();
  Run run{.job = job,
          .device = broker.device,
          .text_bytes = text.size(),
          .memory_before = broker.memory};
  for (const tools::ProbedBroker& each : brokers) run.broker_pids.push_back(each.device.broker_pid);

  const CommunicatorId id = CommunicatorId::generate();
  const Scoreboard board(job);
  tools::WorkerGroup workers;
  for (int rank = 0; rank < job.ranks; ++rank) {
    Job own = job;
    own.session = brokers[broker_of(job, rank)].options;
    if (own.session.gpu == broker.options.gpu) ++run.ranks_on_device;
    run.pids.push_back(workers.spawn("rank " + std::to_string(rank),
                                     [&] { run_rank(own, text, id, rank, board); }));
  }
  progress(run);
  workers.join([&] {
    const std::size_t done = board.summary->steps_done.load(std::memory_order_acquire);
    while (run.losses.size() < done) {
      run.losses.push_back(board.losses[run.losses.size()]);
      progress(run);
    }
  });

  run.ranks.assign(board.ranks.span().begin(), board.ranks.span().end());
  run.memory = board.summary->memory;
  run.seconds = board.summary->seconds;
  run.sample = board.summary->sample.str();
  for (std::size_t rank = 1; rank < run.ranks.size(); ++rank) {
    if (run.ranks[rank].checksum != run.ranks[0].checksum) {
      throw std::runtime_error("ranks 0 and " + std::to_string(rank) +
                               " ended with different parameters; please report this as a bug");
    }
  }
  return run;
}

}  // namespace ctxbroker::train
