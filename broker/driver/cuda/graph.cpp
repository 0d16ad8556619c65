#include "broker/driver/cuda/graph.hpp"

#include <utility>

#include "broker/driver/cuda/function.hpp"

namespace ctxbroker::broker::cuda {
namespace {

constexpr std::string_view kAdd = "add a node to a graph";

Function& function_of(const KernelLaunch& launch) {
  return static_cast<Function&>(*launch.function);
}

CUDA_KERNEL_NODE_PARAMS describe_kernel(const KernelLaunch& launch) {
  Function& kernel = function_of(launch);
  const ipc::LaunchShape& shape = launch.shape;
  return {kernel.handle(), shape.grid[0],      shape.grid[1],
          shape.grid[2],   shape.block[0],     shape.block[1],
          shape.block[2],  shape.shared_bytes, kernel.point_into(launch.parameters)};
}

CUgraphNode add_kernel(const KernelLaunch& launch, const ipc::LaunchShape& shape, CUgraph body,
                       std::span<const CUgraphNode> after) {
  CUgraphNode node = nullptr;
  const CUDA_KERNEL_NODE_PARAMS parameters = describe_kernel(launch);
  check(api().cuGraphAddKernelNode(&node, body, after.data(), after.size(), &parameters), kAdd);
  const LaunchConfig config(shape);
  for (const CUlaunchAttribute& attribute :
       std::span(config.attributes).first(config.config.numAttrs)) {
    check(api().cuGraphKernelNodeSetAttribute(node, attribute.id, &attribute.value),
          "give a kernel its launch attributes");
  }
  return node;
}

CUDA_MEMSET_NODE_PARAMS describe_fill(const ipc::Fill& fill) {
  return {fill.to,    fill.pitch, static_cast<unsigned>(fill.value),
          fill.width, fill.count, fill.rows};
}

/// The part of a kernel's shape that an instantiated graph cannot change.
ipc::LaunchShape attributes_of(const NodeWork& work) {
  const auto* const launch = std::get_if<KernelLaunch>(&work);
  ipc::LaunchShape shape = launch != nullptr
                               ? function_of(*launch).with_required_clusters(launch->shape)
                               : ipc::LaunchShape{};
  shape.grid = shape.block = {};
  shape.shared_bytes = 0;
  return shape;
}

}  // namespace

CUDA_MEMCPY3D describe(const ipc::Box& box) {
  return {.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
          .srcDevice = box.from.address,
          .srcPitch = std::max(box.from.pitch, box.width),
          .srcHeight = std::max(box.from.rows, box.height),
          .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
          .dstDevice = box.to.address,
          .dstPitch = std::max(box.to.pitch, box.width),
          .dstHeight = std::max(box.to.rows, box.height),
          .WidthInBytes = box.width,
          .Height = box.height,
          .Depth = box.depth};
}

void try_as_graph(const KernelLaunch& launch, bool instantiate) {
  CUgraph graph = nullptr;
  check(api().cuGraphCreate(&graph, 0), "create a graph");
  const Lease destroy = make_lease([graph] { api().cuGraphDestroy(graph); });
  add_kernel(launch, launch.shape, graph, {});
  if (!instantiate) return;
  CUgraphExec executable = nullptr;
  check(api().cuGraphInstantiateWithFlags(&executable, graph, 0), "instantiate a graph");
  api().cuGraphExecDestroy(executable);
}

NativeGraph::NativeGraph(const GraphDescription& description, CUcontext context,
                         const PinnedRanges& pinned)
    : context_(context), pinned_(pinned) {
  check(api().cuGraphCreate(&bodies_.emplace_back(), 0), "create a graph");
  graph_.reset(bodies_[0]);
  create_conditions(description.conditions);
  std::vector<bool> read(description.conditions.size() + 1);
  std::vector<CUgraphNode> after;
  for (const auto& [work, dependencies, body] : description.nodes) {
    after.clear();
    for (const std::uint32_t index : dependencies) after.push_back(nodes_[index].handle);
    nodes_.push_back({add(work, bodies_[body], after), is_split(work) ? kNoKind : work.index(),
                      attributes_of(work)});
    if (const auto* const conditional = std::get_if<ipc::Conditional>(&work))
      read[conditional->condition] = true;
  }
  // The driver wants a node for each condition, also for those that only keep the numbering.
  for (std::uint32_t condition = 1; condition < read.size(); ++condition) {
    if (read[condition]) continue;
    std::ignore = add(ipc::Conditional{condition, ipc::Conditional::Kind::kIf, 1}, bodies_[0], {});
  }
}

void NativeGraph::create_conditions(std::span<const ipc::Condition> conditions) {
  CUgraphConditionalHandle expected = 0;
  for (const auto& [initial, reset_at_launch] : conditions) {
    CUgraphConditionalHandle handle = 0;
    check(api().cuGraphConditionalHandleCreate(
              &handle, graph_.get(), context_, initial,
              reset_at_launch != 0 ? CU_GRAPH_COND_ASSIGN_DEFAULT : 0),
          "create a graph's condition");
    // The client has put these numbers in its kernels' parameters already.
    if (handle != ++expected) {
      throw Failure(Code::kNotSupported,
                    "conditional graph nodes are not supported with this NVIDIA driver, which does "
                    "not number a graph's conditions from 1; update ctxbroker");
    }
  }
}

bool NativeGraph::is_split(const NodeWork& work) const {
  if (const auto* const box = std::get_if<ipc::Box>(&work)) return pinned_.split(*box).size() > 1;
  const auto* const fill = std::get_if<ipc::Fill>(&work);
  return fill != nullptr && pinned_.split(*fill).size() > 1;
}

CUgraphNode NativeGraph::add(const NodeWork& work, CUgraph body,
                             std::span<const CUgraphNode> after) {
  CUgraphNode node = nullptr;
  CUgraphNode previous = nullptr;
  // Each further call adds a node behind the last.
  const auto add_with = [&](auto function, auto... arguments) {
    check(function(&node, body, after.data(), after.size(), arguments...), kAdd);
    previous = node;
    after = {&previous, 1};
  };
  if (const auto* const launch = std::get_if<KernelLaunch>(&work)) {
    Function& function = function_of(*launch);
    const Function::Hold hold = function.prepare(launch->shape);
    node = add_kernel(*launch, function.with_required_clusters(launch->shape), body, after);
  } else if (const auto* const box = std::get_if<ipc::Box>(&work)) {
    for (const ipc::Box& part : pinned_.split(*box)) {
      const CUDA_MEMCPY3D parameters = describe(part);
      add_with(api().cuGraphAddMemcpyNode, &parameters, context_);
    }
  } else if (const auto* const fill = std::get_if<ipc::Fill>(&work)) {
    for (const ipc::Fill& part : pinned_.split(*fill)) {
      const CUDA_MEMSET_NODE_PARAMS parameters = describe_fill(part);
      add_with(api().cuGraphAddMemsetNode, &parameters, context_);
    }
  } else if (const auto* const conditional = std::get_if<ipc::Conditional>(&work)) {
    CUgraphNodeParams parameters{.type = CU_GRAPH_NODE_TYPE_CONDITIONAL};
    parameters.conditional = {conditional->condition,
                              static_cast<CUgraphConditionalNodeType>(conditional->kind),
                              conditional->bodies, nullptr, context_};
    check(api().cuGraphAddNode(&node, body, after.data(), nullptr, after.size(), &parameters),
          kAdd);
    std::copy_n(parameters.conditional.phGraph_out, conditional->bodies,
                std::back_inserter(bodies_));
  } else if (const auto* const event = std::get_if<DriverEventRef>(&work)) {
    add_with(api().cuGraphAddEventRecordNode, Streams::native_handle(**event));
  } else {
    add_with(api().cuGraphAddEmptyNode);
  }
  return node;
}

void NativeGraph::instantiate() {
  const auto prepared = Function::keep_all_prepared();
  CUgraphExec made = nullptr;
  check(api().cuGraphInstantiateWithFlags(&made, graph_.get(), 0), "instantiate a graph");
  executable_.reset(made);
}

bool NativeGraph::update(std::uint32_t index, const NodeWork& work) {
  Node& node = nodes_[index];
  const bool enabled = !std::holds_alternative<std::monostate>(work);
  if (!enabled && node.kind == work.index()) return true;
  if (node.kind == kNoKind || is_split(work)) return false;
  if (enabled && (node.kind != work.index() || node.attributes != attributes_of(work)))
    return false;
  CUresult result = CUDA_SUCCESS;
  if (const auto* const launch = std::get_if<KernelLaunch>(&work)) {
    const Function::Hold hold = function_of(*launch).prepare(launch->shape);
    const CUDA_KERNEL_NODE_PARAMS parameters = describe_kernel(*launch);
    result = api().cuGraphExecKernelNodeSetParams(executable(), node.handle, &parameters);
  } else if (const auto* const box = std::get_if<ipc::Box>(&work)) {
    const CUDA_MEMCPY3D parameters = describe(*box);
    result = api().cuGraphExecMemcpyNodeSetParams(executable(), node.handle, &parameters, context_);
  } else if (const auto* const fill = std::get_if<ipc::Fill>(&work)) {
    const CUDA_MEMSET_NODE_PARAMS parameters = describe_fill(*fill);
    result = api().cuGraphExecMemsetNodeSetParams(executable(), node.handle, &parameters, context_);
  } else if (const auto* const event = std::get_if<DriverEventRef>(&work)) {
    result = api().cuGraphExecEventRecordNodeSetEvent(executable(), node.handle,
                                                      Streams::native_handle(**event));
  }
  if (result == CUDA_SUCCESS && std::exchange(node.enabled, enabled) != enabled)
    result = api().cuGraphNodeSetEnabled(executable(), node.handle, enabled ? 1 : 0);
  return result == CUDA_SUCCESS;
}

Graph::Graph(GraphDescription description, std::shared_ptr<Context> context,
             const PinnedRanges& pinned, const Streams& streams)
    : description_(std::move(description)),
      context_(std::move(context)),
      pinned_(pinned),
      streams_(streams) {
  for (GraphDescription::Node& node : description_.nodes) replace_copy_within_host(node.work);
  build();
}

void Graph::replace_copy_within_host(NodeWork& work) {
  const auto* const box = std::get_if<ipc::Box>(&work);
  auto plan = box != nullptr ? streams_.plan_within_host(*box) : std::nullopt;
  if (!plan) return;
  if (!copy_kernel_) copy_kernel_ = streams_.own_kernel(plan->kernel);
  work = launch_of(*copy_kernel_, std::move(*plan));
}

void Graph::build() {
  // First, so that the new one fits in the old one's room in the context's pools.
  Lease old = std::move(native_);
  if (old && release_later && !description_.conditions.empty()) release_later(std::move(old));
  old.reset();
  const Lease entered = context_->enter();
  native_ = std::make_unique<NativeGraph>(description_, context_->handle(), pinned_);
  native_->instantiate();
  outdated_ = false;
}

void Graph::update(std::uint32_t node, NodeWork work) {
  const Lease entered = context_->enter();
  replace_copy_within_host(work);
  outdated_ = outdated_ || !native_->update(node, work);
  description_.nodes[node].work = std::move(work);
}

CUgraphExec Graph::executable() {
  if (outdated_) build();
  return native_->executable();
}

}  // namespace ctxbroker::broker::cuda
