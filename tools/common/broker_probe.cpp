#include "tools/common/broker_probe.hpp"

#include "tools/common/shared.hpp"
#include "tools/common/worker_group.hpp"

namespace ctxbroker::tools {

ProbedBroker probe_broker(const SessionOptions& options) {
  struct Answer {
    Backend backend;
    SharedText name;
    SharedText gpu;
    int compute_capability;
    int multiprocessors;
    int broker_pid;
    MemoryInfo memory;
  };
  const Shared<Answer> answer;

  WorkerGroup child;
  child.spawn("", [&] {
    const Session session(options);
    const DeviceInfo& info = session.info();
    answer->backend = info.backend;
    answer->name.assign(info.name);
    answer->gpu.assign(info.gpu);
    answer->compute_capability = info.compute_capability;
    answer->multiprocessors = info.multiprocessors;
    answer->broker_pid = info.broker_pid;
    answer->memory = session.memory();
  });
  child.join();

  return {
      .device = {answer->backend, answer->name.str(), answer->gpu.str(), answer->compute_capability,
                 answer->multiprocessors, answer->broker_pid},
      .memory = answer->memory,
      .options = {.backend = answer->backend, .gpu = answer->gpu.str(), .broker = options.broker}};
}

}  // namespace ctxbroker::tools
