#include "tools/bench/memory.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <ctxbroker/ctxbroker.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench_kernels.hpp"
#include "tools/bench/device_meter.hpp"
#include "tools/bench/own_context.hpp"
#include "tools/bench/private_broker.hpp"
#include "tools/common/procfs.hpp"
#include "tools/common/shared.hpp"
#include "tools/common/worker_group.hpp"
#include "util/setting.hpp"

namespace ctxbroker::bench {
namespace {

using tools::Shared;
using tools::WorkerGroup;

constexpr unsigned kValues = kTensorBytes / sizeof(unsigned);
constexpr const char* kKernel = "count_up";

/// Whether a Session with these options would use a GPU. It must be known before one is opened.
bool wants_gpu(const SessionOptions& options) {
  if (options.backend) return options.backend == Backend::kCuda;
  return parse_backend(util::setting("CTXBROKER_BACKEND", "cuda")) == Backend::kCuda;
}

void check_kernel_ran(const std::vector<unsigned>& values) {
  for (unsigned i = 0; i < kValues; ++i) {
    if (values[i] != i) throw std::runtime_error("the kernel gave a wrong result");
  }
}

/// Returns once each worker holds a tensor that its kernel has filled.
MemoryResult start_broker_workers(WorkerGroup& group, const PrivateBroker& broker, int workers) {
  struct Tally {
    std::atomic<int> ready;
    std::atomic<int> drivers_loaded;
    std::atomic<std::size_t> backing_bytes;
  };
  const Shared<Tally> tally;
  for (int worker = 0; worker < workers; ++worker) {
    group.spawn("worker " + std::to_string(worker) + " on the broker", [&] {
      const Session session(broker.options());
      const Module module(session, bench_kernels());
      const Tensor tensor(session, DType::kUint32, {kValues});
      session.stream().launch(module.kernel(kKernel), LaunchConfig::over(kValues), tensor, kValues);
      check_kernel_ran(session.stream().download<unsigned>(tensor));
      tally->drivers_loaded += tools::driver_loaded() ? 1 : 0;
      tally->backing_bytes += session.memory().session;
      ++tally->ready;
      WorkerGroup::hold();
    });
  }
  group.wait_until([&] { return tally->ready == workers; });
  return {.device = broker.device(),
          .workers = workers,
          .drivers_loaded = tally->drivers_loaded,
          .backing_bytes = tally->backing_bytes};
}

/// Likewise, with no broker.
void start_own_workers(WorkerGroup& group, const std::string& gpu, int workers) {
  const Shared<std::atomic<int>> ready;
  for (int worker = 0; worker < workers; ++worker) {
    group.spawn("worker " + std::to_string(worker) + " with its own context", [&] {
      const OwnContext context(gpu);
      check_kernel_ran(context.run(bench_kernels(), kKernel, kValues));
      ++*ready;
      WorkerGroup::hold();
    });
  }
  group.wait_until([&] { return *ready == workers; });
}

MemoryCost cost_of(std::int64_t fixed, std::int64_t of_workers, int workers) {
  return {.fixed = fixed,
          .per_worker = of_workers / workers - static_cast<std::int64_t>(kTensorBytes),
          .total = fixed + of_workers};
}

MemoryResult measure_on_gpu(const MemoryOptions& options) {
  // Nothing is freed between readings, as the driver may take its time to give memory back.
  DeviceMeter meter(options.session.gpu);
  const std::int64_t at_start = meter.used_bytes();

  const PrivateBroker broker({.backend = Backend::kCuda, .gpu = meter.gpu()});
  const std::int64_t with_broker = meter.used_bytes();

  WorkerGroup group;
  MemoryResult result = start_broker_workers(group, broker, options.workers);
  const std::int64_t with_its_workers = meter.used_bytes();

  start_own_workers(group, meter.gpu(), options.workers);
  const std::int64_t with_all = meter.used_bytes();
  group.wait_until([] { return true; });  // A worker that has died would have lowered the reading.

  if (!std::ranges::is_sorted(std::array{at_start, with_broker, with_its_workers, with_all})) {
    throw std::runtime_error("another program freed GPU memory meanwhile; measure on an idle GPU");
  }
  result.broker = cost_of(with_broker - at_start, with_its_workers - with_broker, options.workers);
  result.own_contexts = cost_of(0, with_all - with_its_workers, options.workers);
  return result;
}

}  // namespace

MemoryResult measure_memory(const MemoryOptions& options) {
  if (wants_gpu(options.session)) return measure_on_gpu(options);
  const PrivateBroker broker(options.session);
  WorkerGroup group;
  return start_broker_workers(group, broker, options.workers);
}

}  // namespace ctxbroker::bench
