#include "tools/bench/device_meter.hpp"

#include <chrono>
#include <stdexcept>
#include <thread>

#include "tools/bench/own_context.hpp"

namespace ctxbroker::bench {
namespace {

constexpr std::chrono::milliseconds kPeriod{20};
constexpr std::int64_t kSteadyReadings = 15;
constexpr std::int64_t kMostReadings = 1000;

}  // namespace

DeviceMeter::DeviceMeter(const std::string& gpu) {
  child_.spawn("", [&] {
    const OwnContext context(gpu);
    dial_->gpu.assign(context.gpu());
    for (;; std::this_thread::sleep_for(kPeriod)) {
      dial_->used = static_cast<std::int64_t>(context.used_bytes());
      ++dial_->readings;
    }
  });
  child_.wait_until([&] { return dial_->readings > 0; });
}

std::int64_t DeviceMeter::used_bytes() {
  const std::int64_t first = dial_->readings;
  std::int64_t steady_since = first;
  std::int64_t used = dial_->used;
  child_.wait_until([&] {
    const std::int64_t reading = dial_->readings;
    if (const std::int64_t latest = dial_->used; latest != used) {
      used = latest;
      steady_since = reading;
    }
    if (reading - first > kMostReadings) {
      throw std::runtime_error("the GPU's memory use keeps changing; measure on an idle GPU");
    }
    return reading - steady_since >= kSteadyReadings;
  });
  return used;
}

}  // namespace ctxbroker::bench
