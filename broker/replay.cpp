#include "broker/replay.hpp"

#include <algorithm>
#include <cstring>
#include <unordered_map>
#include <utility>

namespace ctxbroker::broker {
namespace {

using ipc::Clock;

constexpr std::size_t kShortestGraph = 3;
// Between these lengths a run ends where its last launches say so. A loop is then cut at the same
// places in every round, wherever the gathering began.
constexpr std::size_t kShortRun = 12;
constexpr std::size_t kLongestRun = 32;
constexpr std::uint64_t kCutOneIn = 6;

constexpr int kSightingsBeforeGraph = 3;
constexpr int kSightingsAfterFailure = 1000;
constexpr std::size_t kMaxVariants = 32;
constexpr std::size_t kMaxRuns = 256;

std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 29);
}

struct Run {
  struct Launch {
    std::uint64_t version;  // Of the function.
    ipc::LaunchShape shape;
    std::size_t offset, size;  // Of the parameters.
    bool operator==(const Launch&) const = default;
  };

  [[nodiscard]] Bytes parameters_of(std::size_t index) const {
    return Bytes(parameters).subspan(launches[index].offset, launches[index].size);
  }
  /// Both have the same launches.
  [[nodiscard]] bool differs_from(const Run& other, std::size_t index) const {
    const Bytes own = parameters_of(index);
    return !own.empty() &&
           std::memcmp(own.data(), other.parameters_of(index).data(), own.size()) != 0;
  }

  std::vector<Launch> launches;
  std::vector<std::byte> parameters;
};

/// The runs that a stream has seen lately.
class Repertoire {
 public:
  struct Entry {
    Run run;  // As its graph has it.
    std::unique_ptr<DriverGraph> graph;
    int sightings = 0;
    std::uint64_t last_seen = 0;
  };

  /// The entry with these launches and the fewest other parameters, or else a new one. A model's
  /// layers have the same launches, so each gets an entry of its own.
  Entry& closest_to(const Run& run, std::uint64_t hash) {
    if (++clock_ % kMaxRuns == 0 || entries_.size() >= kMaxRuns) forget_the_old();
    const auto [first, last] = entries_.equal_range(hash);
    auto best = last;
    auto oldest = first;
    std::size_t fewest = run.launches.size() / 3 + 1;
    std::size_t variants = 0;
    for (auto next = first; next != last && fewest > 0; ++next, ++variants) {
      if (next->second.last_seen < oldest->second.last_seen) oldest = next;
      const std::size_t changes = count_changes(next->second.run, run, fewest);
      if (changes < fewest) best = next;
      fewest = std::min(fewest, changes);
    }
    if (best == last) {
      if (variants >= kMaxVariants) entries_.erase(oldest);
      best = entries_.emplace(hash, Entry{run});
    }
    best->second.last_seen = clock_;
    return best->second;
  }

 private:
  static std::size_t count_changes(const Run& known, const Run& run, std::size_t enough) {
    if (known.launches != run.launches) return enough;
    std::size_t changes = 0;
    for (std::size_t i = 0; i < run.launches.size() && changes < enough; ++i) {
      changes += run.differs_from(known, i) ? 1 : 0;
    }
    return changes;
  }

  void forget_the_old() {
    const std::uint64_t age = entries_.size() >= kMaxRuns ? kMaxRuns / 2 : 4 * kMaxRuns;
    std::erase_if(entries_, [&](const auto& old) { return clock_ - old.second.last_seen > age; });
  }

  std::unordered_multimap<std::uint64_t, Entry> entries_;
  std::uint64_t clock_ = 0;
};

class ReplayingStream : public DriverStream {
 public:
  ReplayingStream(std::unique_ptr<DriverStream> stream, Driver& driver, ReplayPolicy policy)
      : stream_(std::move(stream)), driver_(driver), policy_(std::move(policy)) {}

  void launch(DriverFunction& function, const ipc::LaunchShape& shape, Bytes parameters) override {
    if (shape.cooperative != 0 || (!holds_work() && !policy_.worthwhile())) {
      return after_run().launch(function, shape, parameters);
    }
    if (!holds_work()) began_ = Clock::now();
    run_.launches.push_back({function.version, shape, run_.parameters.size(), parameters.size()});
    ipc::append(run_.parameters, parameters);
    functions_.push_back(&function);

    const std::uint64_t own = mix(mix(function.version, shape.grid[0]), shape.grid[1]);
    const bool cut = mix(std::exchange(previous_, own), own) % kCutOneIn == 0;
    hash_ = mix(hash_, own);
    if (++since_cut_ >= (cut ? kShortRun : kLongestRun)) after_run();
  }

  [[nodiscard]] bool holds_work() const override { return !functions_.empty(); }
  // Where a pause falls is chance, so neither part of its run is worth learning.
  void release(Clock::time_point held_before) override {
    if (began_ <= held_before) end_run(false);
  }
  EventRef record(bool timing) override { return after_run().record(timing); }
  [[nodiscard]] bool idle() const override { return !holds_work() && stream_->idle(); }

  void wait(const DriverEvent& event) override { after_run().wait(event); }
  void write(Address to, Bytes data) override { after_run().write(to, data); }
  void run(const kernels::Collective& collective) override { after_run().run(collective); }
  void replay(DriverGraph& graph) override { after_run().replay(graph); }
  void copy(const ipc::Box& box) override { after_run().copy(box); }
  void fill(const ipc::Fill& fill) override { after_run().fill(fill); }
  void copy(Address to, Address from, std::uint64_t size) override {
    after_run().copy(to, from, size);
  }

 private:
  DriverStream& after_run() {
    end_run(std::exchange(since_cut_, 0) == functions_.size());
    return *stream_;
  }

  void end_run(bool learn) {
    if (!holds_work()) return;
    try {
      if (DriverGraph* const graph = learn ? graph_for_run() : nullptr) {
        stream_->replay(*graph);
        policy_.on_replay(functions_.size());
      } else {
        for (std::size_t i = 0; i < functions_.size(); ++i)
          stream_->launch(*functions_[i], run_.launches[i].shape, run_.parameters_of(i));
      }
    } catch (...) {
      forget_run();
      throw;
    }
    forget_run();
  }

  void forget_run() {
    run_.launches.clear();
    run_.parameters.clear();
    functions_.clear();
    hash_ = 0;
  }

  [[nodiscard]] KernelLaunch work_at(std::size_t index) const {
    const Bytes parameters = run_.parameters_of(index);
    return {functions_[index], run_.launches[index].shape, {parameters.begin(), parameters.end()}};
  }

  /// Null if the run is to be launched kernel by kernel.
  DriverGraph* graph_for_run() {
    if (functions_.size() < kShortestGraph) return nullptr;
    Repertoire::Entry& known = repertoire_.closest_to(run_, hash_);
    try {
      if (known.graph) {
        update(known);
      } else if (++known.sightings >= kSightingsBeforeGraph) {
        known.graph = build();
      }
    } catch (const Failure& failure) {
      if (ipc::is_device_fault(failure.code())) throw;
      // The GPU may be full. If the launches are to blame, they will fail by themselves.
      known.graph.reset();
      known.sightings = -kSightingsAfterFailure;
    }
    known.run.parameters = run_.parameters;
    return known.graph.get();
  }

  std::unique_ptr<DriverGraph> build() {
    GraphDescription chain;
    for (std::uint32_t i = 0; i < functions_.size(); ++i) {
      chain.nodes.push_back({work_at(i)});
      if (i > 0) chain.nodes.back().dependencies = {i - 1};
    }
    return driver_.create_graph(std::move(chain));
  }

  void update(const Repertoire::Entry& known) {
    for (std::uint32_t i = 0; i < functions_.size(); ++i) {
      if (run_.differs_from(known.run, i)) known.graph->update(i, work_at(i));
    }
  }

  std::unique_ptr<DriverStream> stream_;
  Driver& driver_;
  ReplayPolicy policy_;
  Repertoire repertoire_;

  Run run_;
  std::vector<DriverFunction*> functions_;  // One for each of its launches.
  std::size_t since_cut_ = 0;               // More than those, after a release.
  std::uint64_t hash_ = 0;
  std::uint64_t previous_ = 0;
  Clock::time_point began_;
};

}  // namespace

std::unique_ptr<DriverStream> with_replay(std::unique_ptr<DriverStream> stream, Driver& driver,
                                          ReplayPolicy policy) {
  return std::make_unique<ReplayingStream>(std::move(stream), driver, std::move(policy));
}

}  // namespace ctxbroker::broker
