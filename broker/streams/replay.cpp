#include "broker/streams/replay.hpp"

#include <algorithm>
#include <utility>
#include <variant>

#include "broker/streams/run_cache.hpp"
#include "util/hash.hpp"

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

/// Larger copies stay with the copy engines, which take no multiprocessors.
constexpr std::uint64_t kLargestCopy = 256 << 10;

/// In a graph, the broker's own kernels do these two. A chain of kernels is the quickest kind of
/// graph, and the driver does not look at the addresses in it.
struct Copy {
  Address to, from;
  std::uint64_t size;
};
struct Fill {
  Address to;
  std::uint64_t count, value, width;
};
using HeldEvent = std::shared_ptr<DriverEvent>;
using Step = std::variant<DriverFunction*, Copy, Fill, HeldEvent>;

class ReplayingStream : public DriverStream {
 public:
  ReplayingStream(std::unique_ptr<DriverStream> stream, WorkTarget& target, const TimeSource& time,
                  ReplayPolicy policy)
      : stream_(std::move(stream)), target_(target), time_(time), policy_(std::move(policy)) {}

  void launch(DriverFunction& function, const ipc::LaunchShape& shape, Bytes parameters) override {
    if (shape.cooperative != 0 || (!holds_launches() && !policy_.worthwhile())) {
      return after_run().launch(function, shape, parameters);
    }
    if (!holds_launches()) began_ = time_.now();
    add(&function, function.version, shape, parameters);
  }

  void copy_in_run(Address to, Address from, std::uint64_t size) override {
    const bool overlaps = to < from + size && from < to + size;
    if (!holds_launches() || size > kLargestCopy || overlaps) return copy(to, from, size);
    add_other(Copy{to, from, size});
  }

  void fill(const ipc::Fill& fill) override {
    if (!holds_launches() || fill.rows != 1) return after_run().fill(fill);
    add_other(Fill{fill.to, fill.count, fill.value, fill.width});
  }

  DriverEventRef record_in_run() override {
    const HeldEvent event = holds_launches() ? stream_->create_event() : nullptr;
    if (!event) return record(false);
    event->held_until = Clock::time_point::max();
    add_other(event);
    return event;
  }

  void release(const DriverEvent& event) override {
    const auto is_it = [&](const Step& step) {
      const auto* const held = std::get_if<HeldEvent>(&step);
      return held != nullptr && held->get() == &event;
    };
    if (std::ranges::any_of(steps_, is_it)) after_run();
  }

  [[nodiscard]] bool holds_launches() const override { return !steps_.empty(); }
  // Where a pause falls is chance, so neither part of its run is worth learning. But a program
  // that pauses at an event is likely to pause there again.
  void flush_launches_older_than(Clock::time_point deadline) override {
    if (!holds_launches() || began_ > deadline) return;
    if (std::holds_alternative<HeldEvent>(steps_.back())) {
      after_run();
    } else {
      end_run(false);
    }
  }
  DriverEventRef record(bool timing) override { return after_run().record(timing); }
  DriverProgressRef record_progress() override {
    end_run(false);
    return stream_->record_progress();
  }
  [[nodiscard]] bool idle() const override { return !holds_launches() && stream_->idle(); }

  void wait(const DriverEvent& event) override { after_run().wait(event); }
  void write(Address to, Bytes data) override { after_run().write(to, data); }
  void run(const kernels::Collective& collective) override { after_run().run(collective); }
  void launch_graph(DriverGraph& graph) override { after_run().launch_graph(graph); }
  void copy(const ipc::Box& box) override { after_run().copy(box); }
  void copy(DriverArray& array, const ipc::ArrayCopy& how) override {
    after_run().copy(array, how);
  }
  void copy(Address to, Address from, std::uint64_t size) override {
    after_run().copy(to, from, size);
  }

 private:
  void add(Step step, std::uint64_t version, const ipc::LaunchShape& shape, Bytes parameters) {
    run_.launches.push_back({version, shape, run_.parameters.size(), parameters.size()});
    ipc::append(run_.parameters, parameters);
    steps_.push_back(std::move(step));

    const std::uint64_t own = util::combine(util::combine(version, shape.grid[0]), shape.grid[1]);
    const bool cut = util::combine(std::exchange(previous_, own), own) % kCutOneIn == 0;
    hashes_.push_back(util::combine(hashes_.empty() ? 0 : hashes_.back(), own));
    if (++since_cut_ >= (cut ? kShortRun : kLongestRun)) after_run();
  }

  /// Counts it as a launch of a version that no function has.
  template <class Other>
  void add_other(const Other& other) {
    Step step = other;
    const std::uint64_t version = ~std::uint64_t{step.index()};
    if constexpr (std::is_same_v<Other, HeldEvent>) {
      add(std::move(step), version, {}, {});
    } else {
      add(std::move(step), version, {}, ipc::bytes_of(other));
    }
  }

  DriverStream& after_run() {
    end_run(std::exchange(since_cut_, 0) == steps_.size());
    return *stream_;
  }

  void end_run(bool learn) {
    if (!holds_launches()) return;
    // Events at the end need no nodes. The first step is a launch.
    while (std::holds_alternative<HeldEvent>(steps_[run_.launches.size() - 1]))
      run_.launches.pop_back();
    std::size_t issued = 0;
    try {
      if (DriverGraph* const graph = learn ? graph_for_run() : nullptr) {
        stream_->launch_graph(*graph);
        issued = run_.launches.size();
        policy_.on_replay(static_cast<std::size_t>(
            std::ranges::count_if(steps_, [](const Step& step) { return step.index() == 0; })));
      }
      for (; issued < steps_.size(); ++issued) issue(issued);
    } catch (...) {
      // The session ends, and then waits for its events.
      const std::vector unissued(steps_.begin() + static_cast<std::ptrdiff_t>(issued),
                                 steps_.end());
      forget_run();
      for (const Step& step : unissued) {
        if (const auto* const event = std::get_if<HeldEvent>(&step))
          stream_->record_created(**event);
      }
      throw;
    }
    forget_run();
  }

  void issue(std::size_t index) {
    const Step& step = steps_[index];
    if (const auto* const function = std::get_if<DriverFunction*>(&step)) {
      stream_->launch(**function, run_.launches[index].shape, run_.parameters_of(index));
    } else if (const auto* const copy = std::get_if<Copy>(&step)) {
      stream_->copy(copy->to, copy->from, copy->size);
    } else if (const auto* const fill = std::get_if<Fill>(&step)) {
      stream_->fill({.to = fill->to,
                     .count = fill->count,
                     .value = fill->value,
                     .width = static_cast<std::uint32_t>(fill->width)});
    } else {
      stream_->record_created(*std::get<HeldEvent>(step));
    }
  }

  void forget_run() {
    for (const Step& step : steps_) {
      if (const auto* const event = std::get_if<HeldEvent>(&step))
        (*event)->held_until = time_.now();
    }
    run_.launches.clear();
    run_.parameters.clear();
    steps_.clear();
    hashes_.clear();
  }

  [[nodiscard]] NodeWork work_at(std::size_t index) const {
    const Step& step = steps_[index];
    if (const auto* const copy = std::get_if<Copy>(&step)) {
      return own_launch(kernels::Collective{.pattern = kernels::Pattern::kGather,
                                            .count = copy->size,
                                            .inputs = {{copy->from}},
                                            .outputs = {copy->to}});
    }
    if (const auto* const fill = std::get_if<Fill>(&step)) {
      return own_launch(kernels::Fill{fill->to, fill->count, fill->value,
                                      static_cast<std::uint32_t>(fill->width)});
    }
    if (const auto* const event = std::get_if<HeldEvent>(&step)) return DriverEventRef(*event);
    const Bytes parameters = run_.parameters_of(index);
    return KernelLaunch{std::get<DriverFunction*>(step),
                        run_.launches[index].shape,
                        {parameters.begin(), parameters.end()}};
  }

  template <class Work>
  [[nodiscard]] KernelLaunch own_launch(const Work& work) const {
    kernels::GpuLaunch plan = kernels::plan_for_gpu(work, policy_.multiprocessors);
    DriverFunction* const kernel = stream_->own_kernel(plan.kernel);
    if (kernel == nullptr) throw Failure(Code::kNotSupported, "no graph can run ", plan.kernel);
    return launch_of(*kernel, std::move(plan));
  }

  /// Null if the run is to be issued step by step.
  DriverGraph* graph_for_run() {
    if (run_.launches.size() < kShortestGraph) return nullptr;
    RunCache::Entry& known = run_cache_.closest_to(run_, hashes_[run_.launches.size() - 1]);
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

  /// Null if the context has no room for it yet.
  std::unique_ptr<DriverGraph> build() {
    Lease graph_room = policy_.take_room({.queues = 1, .nodes = run_.launches.size() + 1});
    if (!graph_room) return nullptr;
    GraphDescription chain;
    for (std::uint32_t i = 0; i < run_.launches.size(); ++i) {
      chain.nodes.push_back({work_at(i)});
      if (i > 0) chain.nodes.back().dependencies = {i - 1};
    }
    std::unique_ptr<DriverGraph> graph = target_.create_graph(std::move(chain));
    graph->room = std::move(graph_room);
    return graph;
  }

  void update(const RunCache::Entry& known) {
    for (std::uint32_t i = 0; i < run_.launches.size(); ++i) {
      if (std::holds_alternative<HeldEvent>(steps_[i]) || run_.differs_from(known.run, i))
        known.graph->update(i, work_at(i));
    }
  }

  std::unique_ptr<DriverStream> stream_;
  WorkTarget& target_;
  const TimeSource& time_;
  ReplayPolicy policy_;
  RunCache run_cache_;

  Run run_;
  std::vector<Step> steps_;            // One for each of its launches.
  std::vector<std::uint64_t> hashes_;  // Of the run up to each step.
  std::size_t since_cut_ = 0;          // More than the steps, after a flush.
  std::uint64_t previous_ = 0;
  Clock::time_point began_;
};

}  // namespace

std::unique_ptr<DriverStream> with_replay(std::unique_ptr<DriverStream> stream, WorkTarget& target,
                                          const TimeSource& time, ReplayPolicy policy) {
  return std::make_unique<ReplayingStream>(std::move(stream), target, time, std::move(policy));
}

}  // namespace ctxbroker::broker
