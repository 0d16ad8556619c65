#include "tools/train/worker.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "tools/common/procfs.hpp"
#include "tools/train/dimensions.hpp"
#include "tools/train/model.hpp"
#include "tools/train/random.hpp"
#include "tools/train/text.hpp"
#include "util/hash.hpp"

namespace ctxbroker::train {
namespace {

constexpr std::size_t kSampleBytes = 240;
constexpr float kTemperature = 0.7F;

std::uint64_t checksum(std::span<const float> values) {
  return util::hash_bytes(std::as_bytes(values));
}

/// Picks a byte with the probability that `logits` give it. `chance` is uniform in [0, 1).
char pick(const std::vector<float>& logits, float chance) {
  const float largest = std::ranges::max(logits);
  std::vector<float> running_totals;
  running_totals.reserve(logits.size());
  float total = 0;
  for (const float logit : logits) {
    total += std::exp((logit - largest) / kTemperature);
    running_totals.push_back(total);
  }
  return static_cast<char>(std::ranges::lower_bound(running_totals, chance * total) -
                           running_totals.begin());
}

/// Lets the model go on from a random place in the text. Returns only what the model wrote.
std::string write_sample(Model& model, std::string_view text, std::uint64_t seed) {
  const Random random(seed, Random::Use::kSample);
  std::string sample(text.substr(random.bits(0) % (text.size() - kContext), kContext));
  for (std::size_t i = 0; i < kSampleBytes; ++i) {
    sample += pick(model.predict(std::string_view(sample).substr(i)), random.uniform(i + 1));
  }
  return sample.substr(kContext);
}

}  // namespace

void run_rank(const Job& job, std::string_view text, const CommunicatorId& id, int rank,
              const Scoreboard& board) {
  const Session session(job.session);
  Communicator ranks(session, id, rank, job.ranks);
  const Share share = share_of(job, rank);
  Model model(session, ranks, share.end - share.begin, job.batch, job.seed);
  session.synchronize();

  const auto start = std::chrono::steady_clock::now();
  for (int step = 0; step < job.steps; ++step) {
    const float loss = model.train(draw_windows(text, job, step, share));
    if (!std::isfinite(loss)) {
      throw std::runtime_error("the loss diverged at step " + std::to_string(step + 1) +
                               "; try another --seed");
    }
    if (rank != 0) continue;
    board.losses[step] = loss;
    // Release, paired with the parent's progress report: it sees every loss that is counted.
    board.summary->steps_done.store(step + 1, std::memory_order_release);
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

  const MemoryInfo memory = session.memory();
  ranks.barrier(session.stream());  // No rank frees anything before the memory has been read.
  if (rank == 0) {
    board.summary->seconds = elapsed.count();
    board.summary->memory = memory;
    board.summary->sample.assign(write_sample(model, text, job.seed));
  }
  board.ranks[rank] = {checksum(model.parameters()), memory.session, tools::driver_loaded()};
}

}  // namespace ctxbroker::train
