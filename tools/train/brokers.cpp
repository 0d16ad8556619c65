#include "tools/train/brokers.hpp"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

#include "tools/common/shared.hpp"
#include "tools/common/worker_group.hpp"
#include "util/setting.hpp"

namespace ctxbroker::train {
namespace {

/// Up to `count` GPUs, starting with `first`. A child asks, so that this process stays fit to fork.
std::vector<std::string> gpus_from(const std::string& first, int count) {
  const tools::Shared<tools::SharedText> answers(count);
  tools::WorkerGroup child;
  child.spawn("", [&] {
    std::vector<std::string> gpus = list_gpus();
    std::rotate(gpus.begin(), std::ranges::find(gpus, first), gpus.end());
    gpus.resize(count);
    for (int i = 0; i < count; ++i) answers[i].assign(gpus[i]);
  });
  child.join();
  std::vector<std::string> gpus;
  for (int i = 0; i < count && !answers[i].str().empty(); ++i) gpus.push_back(answers[i].str());
  return gpus;
}

std::string base_name(const Job& job) {
  if (!job.session.broker.empty()) return job.session.broker;
  return std::string(util::setting("CTXBROKER_NAME", "default"));
}

}  // namespace

std::vector<tools::ProbedBroker> start_brokers(const Job& job) {
  if (job.brokers > job.ranks) {
    throw std::invalid_argument(std::to_string(job.brokers) + " brokers are more than the " +
                                std::to_string(job.ranks) +
                                " ranks; use fewer brokers, or more ranks");
  }
  if (job.brokers == 1) return {tools::probe_broker(job.session)};

  // Every rank is on this machine, so NCCL needs no network, and may not cope with the one here.
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  setenv("NCCL_IB_DISABLE", "1", 0);
  std::vector<tools::ProbedBroker> brokers{tools::probe_broker(job.session)};
  const SessionOptions first = brokers.front().options;
  std::vector<std::string> gpus;
  if (first.backend == Backend::kCuda) gpus = gpus_from(first.gpu, job.brokers);
  for (int i = 1; i < job.brokers; ++i) {
    SessionOptions options = first;
    if (std::ssize(gpus) == job.brokers) {
      options.gpu = gpus[i];
    } else {
      constexpr std::size_t kRoomForNumber = 28;
      options.broker = base_name(job).substr(0, kRoomForNumber) + '-' + std::to_string(i);
    }
    brokers.push_back(tools::probe_broker(options));
  }
  brokers.front() = tools::probe_broker(first);  // Its memory figures now include the others.
  return brokers;
}

}  // namespace ctxbroker::train
