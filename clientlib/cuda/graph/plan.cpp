#include "clientlib/cuda/graph/plan.hpp"

#include "clientlib/cuda/context/event.hpp"
#include "clientlib/cuda/context/module.hpp"
#include "clientlib/cuda/context/regions.hpp"

namespace ctxbroker::cuda {
namespace {

/// Whether the node is a kernel with this number as a parameter, or has such a kernel in a body.
bool names_condition(const FlatNode& node, CUgraphConditionalHandle condition) {
  for (const std::vector<FlatNode>& body : node.bodies) {
    for (const FlatNode& inner : body) {
      if (names_condition(inner, condition)) return true;
    }
  }
  const auto* kernel =
      node.source != nullptr ? std::get_if<KernelWork>(&node.source->work) : nullptr;
  return kernel != nullptr &&
         std::ranges::any_of(kernel->function->code().parameters(), [&](ipc::Parameter parameter) {
           return std::ranges::equal(
               Bytes(kernel->parameters).subspan(parameter.offset, parameter.size),
               ipc::bytes_of(condition));
         });
}

bool runs_kernels(const FlatNode& node) {
  return !node.bodies.empty() ||
         (node.source != nullptr && std::holds_alternative<KernelWork>(node.source->work));
}

/// A kernel can set only the conditions of its own graph in the broker, and faults otherwise. So
/// where kernels of other steps come before a conditional node, the setter must plainly be none of
/// those.
void check_setters(std::span<const FlatNode> nodes, const Step& step, std::uint32_t conditional) {
  const std::uint32_t condition =
      std::get<ConditionalWork>(nodes[conditional].source->work).choice.condition;
  bool kernels_outside = false;
  bool named_outside = false;
  bool named_inside = false;
  std::vector<bool> is_ancestor(conditional + 1);
  is_ancestor[conditional] = true;
  for (std::uint32_t index = conditional + 1; index-- > 0;) {
    if (!is_ancestor[index]) continue;
    for (const std::uint32_t earlier : nodes[index].after) is_ancestor[earlier] = true;
    const bool inside = std::ranges::binary_search(step.nodes, index);
    kernels_outside |= !inside && runs_kernels(nodes[index]);
    (inside ? named_inside : named_outside) |= names_condition(nodes[index], condition);
  }
  if (named_outside || (kernels_outside && !named_inside)) {
    refuse(
        "a graph with a host function, an event, a collective or a copy of pageable memory between "
        "a conditional node and a kernel that may set its condition");
  }
}

void run_client_work(const Work& work, Stream& stream) {
  if (const auto* copy = std::get_if<CopyWork>(&work)) {
    stream.core->synchronize();  // A graph reads even pageable memory in its order.
    run(*copy, stream);
  } else if (const auto* fill = std::get_if<FillWork>(&work)) {
    run(*fill, stream);
  } else if (const auto* host = std::get_if<HostWork>(&work)) {
    run(*host, stream);
  } else if (const auto* record = std::get_if<RecordWork>(&work)) {
    record->event->record(*stream.core);
  } else if (const auto* wait = std::get_if<WaitWork>(&work)) {
    wait->event->make_stream_wait(stream);
  } else {
    const auto& foreign = std::get<ForeignWork>(work);
    foreign.work(std::vector(foreign.streams, stream.core));
  }
}

}  // namespace

Plan::Plan(const Graph& graph, Context& context) : context_(context) {
  FlatGraph flat = flatten(graph, context);
  allocations_ = std::move(flat.allocations);
  std::vector<NodeToSchedule> nodes;
  nodes.reserve(flat.nodes.size());
  for (const FlatNode& node : flat.nodes) nodes.push_back({!node.encoded, node.after});
  steps_ = schedule(nodes);
  is_split_with_conditions_ =
      graph.has_conditions() && std::ranges::any_of(nodes, &NodeToSchedule::is_client_node);

  for (const Step& step : steps_) {
    const std::size_t number = tasks_.size();
    Task& task = tasks_.emplace_back();
    if (step.awaited) task.end = std::make_unique<core::Event>(context.session(), false);
    if (step.nodes.empty()) continue;
    if (const FlatNode& first = flat.nodes[step.nodes[0]]; !first.encoded) {
      task.client_work = std::make_shared<const Work>(first.source->work);
      places_[first.source] = {number};
      continue;
    }
    for (const std::uint32_t index : step.nodes) {
      if (is_split_with_conditions_ && !flat.nodes[index].bodies.empty())
        check_setters(flat.nodes, step, index);
    }
    task.graph =
        std::make_unique<BrokerGraph>(context.session(), flat.nodes, step.nodes, *graph.conditions);
    for (std::uint32_t index = 0; const Node* source : task.graph->sources())
      places_[source] = {number, index++};
  }
}

bool Plan::update(const Node& node, const Work& work, bool enabled) {
  const auto place = places_.find(&node);
  if (place == places_.end()) return std::holds_alternative<EmptyWork>(work);
  auto encoded = encode(work, enabled, context_);
  Task& task = tasks_[place->second.step];
  if (encoded.has_value() != (task.graph != nullptr)) return false;
  if (is_split_with_conditions_ && std::holds_alternative<KernelWork>(work)) return false;
  if (encoded) {
    task.graph->set(place->second.index, std::move(*encoded));
  } else {
    task.client_work = std::make_shared<const Work>(work);
  }
  return true;
}

Plan::Launch Plan::next_launch() {
  Launch launch(tasks_.size());
  for (std::size_t step = 0; step < tasks_.size(); ++step) {
    if (tasks_[step].graph) launch[step] = tasks_[step].graph->take_updates();
    if (tasks_[step].client_work) launch[step] = tasks_[step].client_work;
  }
  return launch;
}

void Plan::run(const Launch& launch, Stream& stream) {
  for (const auto& [address, memory] : allocations_)
    regions().add({address, memory->size, Region::Kind::kGraph, &stream.context, memory});
  for (std::size_t number = 0; number < steps_.size(); ++number) {
    const Step& step = steps_[number];
    const Task& task = tasks_[number];
    Stream& own = step.stream == 0 ? stream : stream.branch(step.stream - 1);
    for (const std::size_t earlier : step.waits) tasks_[earlier].end->make_stream_wait(*own.core);
    if (const auto* updates = std::get_if<BrokerGraph::Updates>(&launch[number]))
      task.graph->launch(*own.core, *updates);
    if (const auto* work = std::get_if<std::shared_ptr<const Work>>(&launch[number]))
      run_client_work(**work, own);
    if (task.end) task.end->record(*own.core);
  }
}

}  // namespace ctxbroker::cuda
