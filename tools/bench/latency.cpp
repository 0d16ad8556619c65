#include "tools/bench/latency.hpp"

#include <array>
#include <chrono>
#include <cstring>
#include <ctxbroker/communicator.hpp>
#include <stdexcept>

#include "tools/bench/private_broker.hpp"
#include "tools/bench/subject.hpp"
#include "tools/common/shared.hpp"
#include "tools/common/worker_group.hpp"

namespace ctxbroker::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kRepeatTime{20};
/// Well inside a stream's window and the ring, so that no launch waits for room.
constexpr int kBatch = 200;
/// Many windows, so that the slower of the two sides sets the pace.
constexpr int kSustainedLaunches = 10'000;
/// A prime, so that a misplaced piece of a copy shows.
constexpr std::size_t kCheckedStride = 61;

struct Figures {
  std::optional<Spread> queue_launch;
  std::optional<Spread> round_trip;
  std::optional<Spread> launch_and_synchronize;
  std::optional<Spread> launch_rate;
  std::optional<Spread> pinned_upload;
  std::optional<Spread> pinned_download;
  std::optional<Spread> pageable_upload;
  std::optional<Spread> pageable_download;
};

struct Column {
  std::string_view name;
  std::string_view unit;
  std::optional<Spread> Figures::*figure;
};

constexpr std::array<Column, 8> kColumns{{
    {"queue_launch", "ns", &Figures::queue_launch},
    {"round_trip", "ns", &Figures::round_trip},
    {"launch_and_synchronize", "ns", &Figures::launch_and_synchronize},
    {"launch_rate", "1/s", &Figures::launch_rate},
    {"pinned_upload", "GB/s", &Figures::pinned_upload},
    {"pinned_download", "GB/s", &Figures::pinned_download},
    {"pageable_upload", "GB/s", &Figures::pageable_upload},
    {"pageable_download", "GB/s", &Figures::pageable_download},
}};

template <class Action>
double nanoseconds_each(int count, const Action& action) {
  const Clock::time_point start = Clock::now();
  for (int i = 0; i < count; ++i) action();
  return std::chrono::duration<double, std::nano>(Clock::now() - start).count() / count;
}

/// A repeat is the median of the samples that fit in its time. One more comes first, to warm up.
template <class Sample>
Spread repeat(int repeats, const Sample& sample) {
  std::vector<double> medians;
  for (int i = 0; i <= repeats; ++i) {
    const Clock::time_point end = Clock::now() + kRepeatTime;
    std::vector<double> samples{sample()};
    while (Clock::now() < end) samples.push_back(sample());
    if (i > 0) medians.push_back(Spread::of(samples).median);
  }
  return Spread::of(medians);
}

void time_launches(Subject& subject, int repeats, Figures& figures) {
  const auto launch = [&] { subject.launch(); };
  const auto launch_and_wait = [&] {
    subject.launch();
    subject.synchronize();
  };
  figures.queue_launch = repeat(repeats, [&] {
    launch_and_wait();  // Empties the queues, and leaves the broker awake.
    return nanoseconds_each(kBatch, launch);
  });
  subject.synchronize();
  figures.launch_and_synchronize =
      repeat(repeats, [&] { return nanoseconds_each(kBatch, launch_and_wait); });
  figures.launch_rate = repeat(repeats, [&] {
    const double all = nanoseconds_each(1, [&] {
      for (int i = 1; i < kSustainedLaunches; ++i) launch();
      launch_and_wait();
    });
    return kSustainedLaunches * 1e9 / all;
  });
}

/// Up, then down. `seed` makes the contents differ from what the device holds.
std::array<Spread, 2> time_copies(Subject& subject, int repeats, std::span<std::byte> host,
                                  std::size_t seed) {
  const auto gigabytes_a_second = [&](const auto& copy) {
    return repeat(repeats, [&] {
      return static_cast<double>(host.size()) / nanoseconds_each(1, [&] {
               copy();
               subject.synchronize();
             });
    });
  };
  const auto expected = [&](std::size_t i) { return static_cast<std::byte>(i + i / 4093 + seed); };
  for (std::size_t i = 0; i < host.size(); i += kCheckedStride) host[i] = expected(i);
  const Spread up = gigabytes_a_second([&] { subject.upload(host); });
  std::memset(host.data(), 0, host.size());
  const Spread down = gigabytes_a_second([&] { subject.download(host); });
  for (std::size_t i = 0; i < host.size(); i += kCheckedStride) {
    if (host[i] != expected(i)) throw std::runtime_error("a copy gave a wrong result");
  }
  return {up, down};
}

void time_subject(Subject& subject, int repeats, Figures& figures) {
  time_launches(subject, repeats, figures);
  const auto pinned = time_copies(subject, repeats, subject.pinned(), 1);
  figures.pinned_upload = pinned[0];
  figures.pinned_download = pinned[1];
  std::vector<std::byte> memory(kCopyBytes);
  const auto pageable = time_copies(subject, repeats, memory, 2);
  figures.pageable_upload = pageable[0];
  figures.pageable_download = pageable[1];
}

/// Asking after a communicator always goes to the broker, and never to the GPU.
Spread time_round_trip(const Session& session, int repeats) {
  const Communicator alone(session, CommunicatorId::generate(), 0, 1);
  return repeat(repeats, [&] { return nanoseconds_each(kBatch, [&] { alone.check(); }); });
}

}  // namespace

LatencyResult measure_latency(const LatencyOptions& options) {
  const PrivateBroker broker(options.session);
  const tools::Shared<Figures> on_broker;
  const tools::Shared<Figures> own;
  tools::WorkerGroup workers;
  workers.spawn("the broker's client", [&] {
    const Session session(broker.options());
    time_subject(*subject_on_broker(session, kCopyBytes), options.repeats, *on_broker);
    on_broker->round_trip = time_round_trip(session, options.repeats);
  });
  workers.join();
  if (broker.device().backend == Backend::kCuda) {
    workers.spawn("the process with its own context", [&] {
      time_subject(*subject_in_own_context(broker.device().gpu, kCopyBytes), options.repeats, *own);
    });
    workers.join();
  }

  LatencyResult result{broker.device(), options.repeats};
  for (const auto& [name, unit, figure] : kColumns) {
    result.rows.push_back({name, unit, ((*on_broker).*figure).value_or(Spread{}), (*own).*figure});
  }
  return result;
}

}  // namespace ctxbroker::bench
