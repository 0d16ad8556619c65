#include "clientlib/cuda/graph/executable.hpp"

#include "clientlib/cuda/event.hpp"
#include "clientlib/cuda/launch.hpp"
#include "clientlib/cuda/regions.hpp"

namespace ctxbroker::cuda {
namespace {

template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

/// A graph in the broker.
class RealGraph {
 public:
  RealGraph(core::SessionRef session, Bytes nodes) : session_(std::move(session)) {
    const auto calling = session_->channel.lock_calls();
    session_->channel.write_blob({&nodes, 1});
    session_->channel.call(ipc::GraphBuild{id_});
  }
  RealGraph(const RealGraph&) = delete;
  ~RealGraph() {
    session_->channel.quietly([&] { session_->channel.post(ipc::GraphDestroy{id_}); });
  }

  [[nodiscard]] ipc::Id id() const { return id_; }

 private:
  core::SessionRef session_;
  ipc::Id id_ = session_->new_id();
};

using Step = std::variant<std::unique_ptr<RealGraph>, Work>;

/// Flattens a graph into steps. Its nodes are numbered as they are added.
class Planner {
 public:
  explicit Planner(Context& context) : context_(context) {}

  /// Adds the graph after the nodes `entry`. Returns the numbers of its last nodes.
  std::vector<std::size_t> add_graph(const Graph& graph, const std::vector<std::size_t>& entry,
                                     const std::set<const Node*>& skipped) {
    std::map<const Node*, std::size_t> numbers;
    std::vector<std::size_t> leaves = graph.nodes().empty() ? entry : std::vector<std::size_t>();
    for (const Node* node : graph.sorted()) {
      std::vector<std::size_t> after =
          node->dependencies.empty() ? entry : std::vector<std::size_t>();
      for (const Node* dependency : node->dependencies) after.push_back(numbers[dependency]);
      if (skipped.contains(node)) {
        add_node(after, {}, {});
      } else {
        std::visit([&](const auto& work) { add(work, after); }, node->work);
      }
      numbers[node] = count_ - 1;
      if (node->dependents.empty()) leaves.push_back(count_ - 1);
    }
    return leaves;
  }

  std::vector<Step> finish() {
    close_run();
    return std::move(steps_);
  }

  /// What a launch leaves allocated.
  std::map<Address, std::shared_ptr<core::Allocation>> allocations;

 private:
  using After = std::vector<std::size_t>;

  void add_node(const After& after, ipc::Opcode opcode, Bytes head, Bytes tail = {}) {
    std::vector<std::uint32_t> dependencies;
    // The stream's order covers those of earlier runs.
    for (const std::size_t number : after) {
      if (number >= run_start_)
        dependencies.push_back(static_cast<std::uint32_t>(number - run_start_));
    }
    ipc::append(
        run_, ipc::bytes_of(ipc::GraphNode{static_cast<std::uint32_t>(dependencies.size()),
                                           static_cast<std::uint32_t>(opcode),
                                           static_cast<std::uint32_t>(head.size() + tail.size())}));
    for (const Bytes part : {std::as_bytes(std::span(dependencies)), head, tail})
      ipc::append(run_, part);
    run_has_work_ |= !head.empty();
    ++count_;
  }

  template <class Command>
  void add_command(const After& after, const Command& command, Bytes tail = {}) {
    add_node(after, ipc::opcode_of(command), ipc::bytes_of(command), tail);
  }

  void add_step(Work work) {
    close_run();
    steps_.emplace_back(std::move(work));
    run_start_ = ++count_;
  }

  void close_run() {
    if (run_has_work_) steps_.emplace_back(std::make_unique<RealGraph>(context_.session(), run_));
    run_.clear();
    run_has_work_ = false;
  }

  void add(const KernelWork& work, const After& after) {
    if (&work.function->context.gpu != &context_.gpu)
      refuse("a graph with kernels on several GPUs");
    core::Function& code = work.function->code();
    check_attributes(code, work.shape);
    add_command(after, ipc::Launch{code.id, work.shape}, work.parameters);
  }

  void add(const CopyWork& work, const After& after) {
    if (!is_direct(work, *context_.session())) return add_step(work);
    add_command(after, ipc::CopyBox{work.box});
  }

  void add(const FillWork& work, const After& after) {
    const std::optional<Region> region = regions().find(work.fill.to);
    if (region && region->kind == Region::Kind::kRegistered) return add_step(work);
    add_command(after, work.fill);
  }

  void add(const ChildWork& work, const After& after) {
    add_node(add_graph(*work.graph, after, {}), {}, {});
  }
  void add(const EmptyWork& /*work*/, const After& after) { add_node(after, {}, {}); }

  void add(const AllocWork& work, const After& after) {
    allocations[work.memory->address] = work.memory;
    add_node(after, {}, {});
  }

  void add(const FreeWork& work, const After& after) {
    allocations.erase(work.address);
    add_node(after, {}, {});
  }

  template <class Other>
  void add(const Other& work, const After& /*after*/) {
    add_step(work);
  }

  Context& context_;
  std::vector<Step> steps_;
  std::vector<std::byte> run_;
  bool run_has_work_ = false;
  std::size_t run_start_ = 0;
  std::size_t count_ = 0;
};

void run_step(const Work& step, Stream& stream) {
  std::visit(
      Overloaded{
          [&](const CopyWork& work) {
            stream.core->synchronize();  // A graph reads even pageable memory in its order.
            run(work, stream);
          },
          [&](const FillWork& work) { run(work, stream); },
          [&](const HostWork& work) { run(work, stream); },
          [&](const RecordWork& work) { work.event->record(*stream.core); },
          [&](const WaitWork& work) { work.event->hold_back(stream); },
          [&](const ForeignWork& work) { work.work(std::vector(work.streams, stream.core)); },
          [](const auto& /*in_a_real_graph*/) {},
      },
      step);
}

}  // namespace

struct Executable::Plan {
  const Gpu* gpu;
  std::vector<Step> steps;
  std::map<Address, std::shared_ptr<core::Allocation>> allocations;
  std::map<std::shared_ptr<UserObject>, std::uint64_t> user_objects;
};

void Executable::replace(const Graph& source) {
  std::ignore = source.sorted();
  if (!graph_) {
    for (const auto& node : source.nodes()) places_.emplace(node->id, places_.size());
  }
  graph_ = source.clone();
  changed();
}

std::size_t Executable::place_of(CUgraphNode original) const {
  const auto found = places_.find(node_of(original).id);
  require(found != places_.end(), "the node is not of the graph that was instantiated");
  return found->second;
}

Node& Executable::twin_of(CUgraphNode original) { return *graph_->nodes()[place_of(original)]; }

void Executable::prepare(Context& context) {
  if (plan_ && plan_->gpu == &context.gpu) return;
  std::set<const Node*> skipped;
  for (const std::size_t place : disabled) skipped.insert(graph_->nodes()[place].get());
  Planner planner(context);
  planner.add_graph(*graph_, {}, skipped);
  plan_ = std::make_shared<Plan>(
      Plan{&context.gpu, planner.finish(), std::move(planner.allocations), graph_->user_objects});
}

void Executable::launch(Stream& stream) {
  std::unique_lock lock(graph_mutex());
  prepare(stream.context);
  const std::shared_ptr<const Plan> plan = plan_;
  lock.unlock();

  const std::lock_guard launching(launch_mutex_);
  for (const auto& [address, memory] : plan->allocations) {
    regions().add({address, memory->size, Region::Kind::kGraph, &stream.context, memory});
  }
  stream.run([&] {
    // Launches of one graph never overlap. A single real graph sees to that by itself.
    const bool in_parts = plan->steps.size() > 1;
    if (in_parts && last_launch_) last_launch_->hold_back(*stream.core);
    for (const Step& step : plan->steps) {
      if (const auto* real = std::get_if<std::unique_ptr<RealGraph>>(&step)) {
        stream.core->submit(ipc::GraphLaunch{(*real)->id()});
      } else {
        run_step(std::get<Work>(step), stream);
      }
    }
    if (!plan->user_objects.empty())
      stream.context.gpu.callbacks().add(*stream.core, [kept = plan->user_objects](Code) {});
    if (!in_parts) return;
    if (!last_launch_)
      last_launch_ = std::make_unique<core::Event>(stream.context.session(), false);
    last_launch_->record(*stream.core);
  });
}

}  // namespace ctxbroker::cuda
