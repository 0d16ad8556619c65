#include "broker/cuda/graph.hpp"

#include "broker/cuda/function.hpp"

namespace ctxbroker::broker::cuda {
namespace {

CUDA_KERNEL_NODE_PARAMS describe(DriverFunction& function, const ipc::LaunchShape& shape,
                                 Bytes parameters) {
  auto& kernel = static_cast<Function&>(function);
  return {kernel.prepare(shape), shape.grid[0],      shape.grid[1],
          shape.grid[2],         shape.block[0],     shape.block[1],
          shape.block[2],        shape.shared_bytes, kernel.point_into(parameters)};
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

Graph::Graph(CUcontext context) : context_(context) {
  check(api().cuGraphCreate(&graph_, 0), "create a graph");
}

Graph::~Graph() {
  if (executable_ != nullptr) api().cuGraphExecDestroy(executable_);
  if (graph_ != nullptr) api().cuGraphDestroy(graph_);
}

void Graph::add_node(std::span<const std::uint32_t> dependencies,
                     const std::function<void()>& give) {
  dependencies_.clear();
  for (const std::uint32_t index : dependencies) dependencies_.push_back(nodes_.at(index));
  nodes_.emplace_back();
  give();
  if (nodes_.back() == nullptr) add(api().cuGraphAddEmptyNode);
}

void Graph::finish() {
  check(api().cuGraphInstantiateWithFlags(&executable_, graph_, 0), "instantiate a graph");
}

void Graph::update(std::uint32_t node, DriverFunction& function, const ipc::LaunchShape& shape,
                   Bytes parameters) {
  const CUDA_KERNEL_NODE_PARAMS description = describe(function, shape, parameters);
  check(api().cuGraphExecKernelNodeSetParams(executable_, nodes_.at(node), &description),
        "update a graph");
}

void Graph::launch(DriverFunction& function, const ipc::LaunchShape& shape, Bytes parameters) {
  const CUDA_KERNEL_NODE_PARAMS node = describe(function, shape, parameters);
  add(api().cuGraphAddKernelNode, &node);
  const LaunchConfig launch(shape);
  for (const CUlaunchAttribute& attribute :
       std::span(launch.attributes).first(launch.config.numAttrs)) {
    check(api().cuGraphKernelNodeSetAttribute(nodes_.back(), attribute.id, &attribute.value),
          "set an attribute of a graph's kernel");
  }
}

void Graph::copy(Address to, Address from, std::uint64_t size) { copy({{to}, {from}, size, 1, 1}); }

void Graph::copy(const ipc::Box& box) {
  const CUDA_MEMCPY3D description = describe(box);
  add(api().cuGraphAddMemcpyNode, &description, context_);
}

void Graph::fill(const ipc::Fill& fill) {
  const CUDA_MEMSET_NODE_PARAMS node{fill.to,    fill.pitch, static_cast<unsigned>(fill.value),
                                     fill.width, fill.count, fill.rows};
  add(api().cuGraphAddMemsetNode, &node, context_);
}

}  // namespace ctxbroker::broker::cuda
