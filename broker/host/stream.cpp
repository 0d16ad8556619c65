#include "broker/host/stream.hpp"

#include <chrono>

#include "broker/host/module.hpp"

namespace ctxbroker::broker::host {
namespace {

using Clock = std::chrono::steady_clock;

void* pointer(Address address) { return reinterpret_cast<void*>(address); }

struct Event : DriverEvent {
  [[nodiscard]] bool finished() const override {
    const bool reached = queue->reached(task);
    check_for_fault();
    return reached;
  }

  [[nodiscard]] float milliseconds_since(const DriverEvent& start) const override {
    const auto& first = static_cast<const Event&>(start);
    if (!time || !first.time || !finished() || !first.finished()) {
      throw Failure(Code::kInvalidHandle, "an event has no time");
    }
    return std::chrono::duration<float, std::milli>(*time - *first.time).count();
  }

  Queue* queue = nullptr;
  std::uint64_t task = 0;
  std::shared_ptr<Clock::time_point> time;
};

/// Turns work into tasks.
template <class Sink>
class TaskMaker : public Sink {
 public:
  virtual void push(std::function<void()> task) = 0;

  void launch(DriverFunction& function, const ipc::LaunchShape& shape, Bytes parameters) override {
    const auto& grid = shape.grid;
    const auto& block = shape.block;
    push([entry = static_cast<Function&>(function).entry,
          sizes = std::array{grid[0], grid[1], grid[2], block[0], block[1], block[2]},
          copy = std::vector(parameters.begin(), parameters.end())] {
      entry(sizes.data(), copy.data());
    });
  }

  void copy(Address to, Address from, std::uint64_t size) override {
    push([=] { std::memmove(pointer(to), pointer(from), size); });
  }

  void copy(const ipc::Box& box) override {
    push([box] { ipc::copy_on_host(box); });
  }

  void fill(const ipc::Fill& fill) override {
    push([fill] {
      for (std::uint64_t row = 0; row < fill.rows; ++row) {
        kernels::run_on_host(
            kernels::Fill{fill.to + row * fill.pitch, fill.count, fill.value, fill.width});
      }
    });
  }
};

/// Runs its nodes one after another, which keeps every dependency.
struct Graph : TaskMaker<DriverGraph> {
  void push(std::function<void()> task) override { tasks->push_back(std::move(task)); }
  void add_node(std::span<const std::uint32_t> /*dependencies*/,
                const std::function<void()>& give) override {
    give();
  }
  void finish() override {}
  /// Only for a graph of kernels alone, which has a task for each node.
  void update(std::uint32_t node, DriverFunction& function, const ipc::LaunchShape& shape,
              Bytes parameters) override {
    tasks = std::make_shared<std::vector<std::function<void()>>>(*tasks);  // The old may be queued.
    launch(function, shape, parameters);
    tasks->at(node) = std::move(tasks->back());
    tasks->pop_back();
  }

  std::shared_ptr<std::vector<std::function<void()>>> tasks =
      std::make_shared<std::vector<std::function<void()>>>();
};

class Stream : public TaskMaker<DriverStream> {
 public:
  explicit Stream(Queue& queue) : queue_(queue) {}

  EventRef record(bool timing) override {
    auto event = std::make_shared<Event>();
    if (timing) {
      event->time = std::make_shared<Clock::time_point>();
      push([time = event->time] { *time = Clock::now(); });
    }
    event->queue = &queue_;
    event->task = last_;
    return event;
  }

  void wait(const DriverEvent& event) override {
    const auto& awaited = static_cast<const Event&>(event);
    if (awaited.finished()) return;
    push([queue = awaited.queue, task = awaited.task] { queue->wait_for(task); });
  }

  [[nodiscard]] bool idle() const override {
    const bool reached = queue_.reached(last_);
    check_for_fault();
    return reached;
  }

  void write(Address to, Bytes data) override {
    push([to, copy = std::vector(data.begin(), data.end())] {
      std::memcpy(pointer(to), copy.data(), copy.size());
    });
  }

  void replay(const DriverGraph& graph) override {
    push([tasks = static_cast<const Graph&>(graph).tasks] {
      for (const auto& task : *tasks) task();
    });
  }

  void run(const kernels::Collective& collective) override {
    push([collective] { kernels::run_on_host(collective); });
  }

  void push(std::function<void()> task) override { last_ = queue_.push(std::move(task)); }

 private:
  Queue& queue_;
  std::uint64_t last_ = 0;
};

}  // namespace

std::unique_ptr<DriverStream> make_stream(Queue& queue) { return std::make_unique<Stream>(queue); }

std::unique_ptr<DriverGraph> make_graph() { return std::make_unique<Graph>(); }

void enqueue(DriverStream& stream, std::function<void()> task) {
  static_cast<Stream&>(stream).push(std::move(task));
}

}  // namespace ctxbroker::broker::host
