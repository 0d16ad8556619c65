// The driver's calls that add a node, or get or set its parameters, in a graph or in its
// executable.
#include "clientlib/cuda/event.hpp"
#include "clientlib/cuda/graph/executable.hpp"
#include "clientlib/cuda/launch.hpp"

namespace ctxbroker::cuda {
namespace {

using Lock = std::lock_guard<std::recursive_mutex>;

// From each form of parameters to work.

template <class Parameters>
requires requires(Parameters given) { given.kernelParams; }
KernelWork work_for(const Parameters* pointer) {
  const Parameters& given = at(pointer);
  const void* handle = given.func;
  Context* context = nullptr;
  if constexpr (requires { given.kern; }) {
    if (handle == nullptr) handle = given.kern;
    if (given.func == nullptr && given.ctx != nullptr) context = &current(given.ctx);
  }
  return kernel_work(function_of(handle, context)->shared_from_this(),
                     {{given.gridDimX, given.gridDimY, given.gridDimZ},
                      {given.blockDimX, given.blockDimY, given.blockDimZ},
                      given.sharedMemBytes},
                     given.kernelParams, given.extra);
}

CopyWork work_for(const CUDA_MEMCPY3D* given) { return copy_work(at(given)); }

FillWork work_for(const CUDA_MEMSET_NODE_PARAMS* given) {
  require(at(given).width > 0 && given->height > 0, "the fill is empty");
  return fill_work(*given);
}

HostWork work_for(const CUDA_HOST_NODE_PARAMS* given) {
  require(at(given).fn != nullptr, "the host function is null");
  return {given->fn, given->userData};
}

ChildWork work_for(CUgraph child) { return {graph_of(child)->clone()}; }

EventRef event_of(CUevent handle) {
  return handles<Event>().find(handle, CUDA_ERROR_INVALID_VALUE);
}

template <class Parameters>
AllocWork allocate_for(Parameters& given) {
  require(given.bytesize > 0 && given.poolProps.allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
              given.poolProps.location.type == CU_MEM_LOCATION_TYPE_DEVICE,
          "a bad size, type or location");
  AllocWork work = alloc_work(context_on(given.poolProps.location.id), given.bytesize);
  given.dptr = work.memory->address;
  return work;
}

Work work_for(CUgraphNodeParams* pointer) {
  CUgraphNodeParams& given = at(pointer);
  switch (given.type) {
    case CU_GRAPH_NODE_TYPE_EMPTY:
      return EmptyWork{};
    case CU_GRAPH_NODE_TYPE_KERNEL:
      return work_for(&given.kernel);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
      return work_for(&given.memcpy.copyParams);
    case CU_GRAPH_NODE_TYPE_MEMSET: {
      const auto& fill = given.memset;
      const CUDA_MEMSET_NODE_PARAMS plain{fill.dst,         fill.pitch, fill.value,
                                          fill.elementSize, fill.width, fill.height};
      return work_for(&plain);
    }
    case CU_GRAPH_NODE_TYPE_HOST: {
      const CUDA_HOST_NODE_PARAMS plain{given.host.fn, given.host.userData};
      return work_for(&plain);
    }
    case CU_GRAPH_NODE_TYPE_GRAPH: {
      const bool moves = given.graph.ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE;
      const ChildWork work =
          moves ? ChildWork{graph_of(given.graph.graph)} : work_for(given.graph.graph);
      require(!moves || program_graphs().erase(given.graph.graph) > 0,
              "the child graph is another's already");
      given.graph.graph = work.graph->handle();
      return work;
    }
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
      return RecordWork{event_of(given.eventRecord.event)};
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
      return WaitWork{event_of(given.eventWait.event)};
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
      return allocate_for(given.alloc);
    case CU_GRAPH_NODE_TYPE_MEM_FREE:
      return free_work(given.free.dptr);
    default:
      require(given.type <= CU_GRAPH_NODE_TYPE_CONDITIONAL, "there is no such type of node");
      refuse("a graph node for conditions, semaphores or stream memory operations");
  }
}

/// `make()` runs only once the rest is known to be right, as it may allocate or free.
template <class Make>
CUresult add(CUgraphNode* node, CUgraph handle, const CUgraphNode* dependencies, std::size_t count,
             const Make& make) {
  const Lock lock(graph_mutex());
  at(node);
  const GraphRef graph = graph_of(handle);
  for (CUgraphNode dependency : list(dependencies, count)) std::ignore = graph->own(dependency);
  return give(node, graph->add(make(), list(dependencies, count)).handle());
}

template <class Kind>
Kind& work_of(Node& node) {
  require(std::holds_alternative<Kind>(node.work), "the node is of another type");
  return std::get<Kind>(node.work);
}

void replace_work(Node& node, Work work) {
  require(work.index() == node.work.index(), "the node is of another type");
  if (auto* kernel = std::get_if<KernelWork>(&work)) {
    // Attributes are no part of a kernel's parameters, so they stay.
    KernelWork& old = work_of<KernelWork>(node);
    old.shape.grid = kernel->shape.grid;
    old.shape.block = kernel->shape.block;
    old.shape.shared_bytes = kernel->shape.shared_bytes;
    kernel->shape = old.shape;
    kernel->attributes = std::move(old.attributes);
  }
  node.work = std::move(work);
}

template <class Make>
CUresult set(CUgraphNode node, const Make& make) {
  const Lock lock(graph_mutex());
  replace_work(node_of(node), make());
  return kOk;
}

template <class Make>
CUresult set(CUgraphExec handle, CUgraphNode node, const Make& make) {
  const Lock lock(graph_mutex());
  const auto executable = handles<Executable>().find(handle, CUDA_ERROR_INVALID_VALUE);
  replace_work(executable->twin_of(node), make());
  executable->changed();
  return kOk;
}

/// Stores `read(work)`.
template <class Kind, class Result, class Read>
CUresult get(CUgraphNode node, Result* result, const Read& read) {
  const Lock lock(graph_mutex());
  return give(result, read(work_of<Kind>(node_of(node))));
}

template <class Parameters>
CUresult get_kernel(CUgraphNode handle, Parameters* result) {
  return get<KernelWork>(handle, result, [&](KernelWork& work) {
    std::vector<void*>& arguments = node_of(handle).arguments;
    arguments.clear();
    for (const ipc::Parameter& parameter : work.function->code().parameters())
      arguments.push_back(&work.parameters[parameter.offset]);
    const ipc::LaunchShape& shape = work.shape;
    return Parameters{work.function->handle(), shape.grid[0],      shape.grid[1],
                      shape.grid[2],           shape.block[0],     shape.block[1],
                      shape.block[2],          shape.shared_bytes, arguments.data()};
  });
}

void check_changeable(const CUgraphNodeParams* given) {
  require(
      at(given).type != CU_GRAPH_NODE_TYPE_MEM_ALLOC && given->type != CU_GRAPH_NODE_TYPE_MEM_FREE,
      "a memory node cannot be changed");
}

}  // namespace

// The calls to add a node of one kind, to set it, and to set it in an executable. `...` declares
// any further parameter that the first and the last have.
#define CTXBROKER_NODE_CALLS(add_name, set_name, exec_name, Given, work, ...)                      \
  CUresult add_name(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, std::size_t count, \
                    Given given __VA_OPT__(, ) __VA_ARGS__) {                                      \
    return add(node, graph, after, count, [&] { return work; });                                   \
  }                                                                                                \
  CUresult set_name(CUgraphNode node, Given given) {                                               \
    return set(node, [&] { return work; });                                                        \
  }                                                                                                \
  CUresult exec_name(CUgraphExec executable, CUgraphNode node,                                     \
                     Given given __VA_OPT__(, ) __VA_ARGS__) {                                     \
    return set(executable, node, [&] { return work; });                                            \
  }

CTXBROKER_NODE_CALLS(cuGraphAddKernelNode, cuGraphKernelNodeSetParams,
                     cuGraphExecKernelNodeSetParams, const CUDA_KERNEL_NODE_PARAMS_v1*,
                     work_for(given))
CTXBROKER_NODE_CALLS(cuGraphAddKernelNode_v2, cuGraphKernelNodeSetParams_v2,
                     cuGraphExecKernelNodeSetParams_v2, const CUDA_KERNEL_NODE_PARAMS*,
                     work_for(given))
CTXBROKER_NODE_CALLS(cuGraphAddMemcpyNode, cuGraphMemcpyNodeSetParams,
                     cuGraphExecMemcpyNodeSetParams, const CUDA_MEMCPY3D*, work_for(given),
                     CUcontext /*context*/)
CTXBROKER_NODE_CALLS(cuGraphAddMemsetNode, cuGraphMemsetNodeSetParams,
                     cuGraphExecMemsetNodeSetParams, const CUDA_MEMSET_NODE_PARAMS*,
                     work_for(given), CUcontext /*context*/)
CTXBROKER_NODE_CALLS(cuGraphAddHostNode, cuGraphHostNodeSetParams, cuGraphExecHostNodeSetParams,
                     const CUDA_HOST_NODE_PARAMS*, work_for(given))
CTXBROKER_NODE_CALLS(cuGraphAddEventRecordNode, cuGraphEventRecordNodeSetEvent,
                     cuGraphExecEventRecordNodeSetEvent, CUevent, RecordWork{event_of(given)})
CTXBROKER_NODE_CALLS(cuGraphAddEventWaitNode, cuGraphEventWaitNodeSetEvent,
                     cuGraphExecEventWaitNodeSetEvent, CUevent, WaitWork{event_of(given)})

CUresult cuGraphAddEmptyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                             std::size_t count) {
  return add(node, graph, after, count, [] { return EmptyWork{}; });
}

CUresult cuGraphAddChildGraphNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                                  std::size_t count, CUgraph child) {
  return add(node, graph, after, count, [&] { return work_for(child); });
}

CUresult cuGraphExecChildGraphNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                            CUgraph child) {
  return set(executable, node, [&] { return work_for(child); });
}

CUresult cuGraphAddMemAllocNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                                std::size_t count, CUDA_MEM_ALLOC_NODE_PARAMS* given) {
  return add(node, graph, after, count, [&] { return allocate_for(at(given)); });
}

CUresult cuGraphAddMemFreeNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                               std::size_t count, CUdeviceptr address) {
  return add(node, graph, after, count, [&] { return free_work(address); });
}

CUresult cuGraphAddNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                        std::size_t count, CUgraphNodeParams* given) {
  require(at(given).type != CU_GRAPH_NODE_TYPE_GRAPH || given->graph.graph != graph,
          "a graph cannot be its own child");
  return add(node, graph, after, count, [&] { return work_for(given); });
}

CUresult cuGraphAddNode_v2(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                           const CUgraphEdgeData* /*edges*/, std::size_t count,
                           CUgraphNodeParams* given) {
  return cuda::cuGraphAddNode(node, graph, after, count, given);
}

CUresult cuGraphNodeSetParams(CUgraphNode node, CUgraphNodeParams* given) {
  check_changeable(given);
  return set(node, [&] { return work_for(given); });
}

CUresult cuGraphExecNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                  CUgraphNodeParams* given) {
  check_changeable(given);
  return set(executable, node, [&] { return work_for(given); });
}

CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS_v1* result) {
  return get_kernel(node, result);
}

CUresult cuGraphKernelNodeGetParams_v2(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS* result) {
  return get_kernel(node, result);
}

CUresult cuGraphMemcpyNodeGetParams(CUgraphNode node, CUDA_MEMCPY3D* result) {
  return get<CopyWork>(node, result, [](const CopyWork& work) { return work.given; });
}

CUresult cuGraphMemsetNodeGetParams(CUgraphNode node, CUDA_MEMSET_NODE_PARAMS* result) {
  return get<FillWork>(node, result, [](const FillWork& work) {
    const ipc::Fill& fill = work.fill;
    return CUDA_MEMSET_NODE_PARAMS{fill.to,    fill.pitch, static_cast<unsigned>(fill.value),
                                   fill.width, fill.count, fill.rows};
  });
}

CUresult cuGraphHostNodeGetParams(CUgraphNode node, CUDA_HOST_NODE_PARAMS* result) {
  return get<HostWork>(node, result, [](const HostWork& work) {
    return CUDA_HOST_NODE_PARAMS{work.function, work.data};
  });
}

CUresult cuGraphEventRecordNodeGetEvent(CUgraphNode node, CUevent* result) {
  return get<RecordWork>(node, result, [](const RecordWork& work) {
    return reinterpret_cast<CUevent>(work.event.get());
  });
}

CUresult cuGraphEventWaitNodeGetEvent(CUgraphNode node, CUevent* result) {
  return get<WaitWork>(node, result, [](const WaitWork& work) {
    return reinterpret_cast<CUevent>(work.event.get());
  });
}

CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode node, CUgraph* result) {
  return get<ChildWork>(node, result, [](const ChildWork& work) { return work.graph->handle(); });
}

CUresult cuGraphMemAllocNodeGetParams(CUgraphNode node, CUDA_MEM_ALLOC_NODE_PARAMS* result) {
  return get<AllocWork>(node, result, [](const AllocWork& work) {
    return CUDA_MEM_ALLOC_NODE_PARAMS{
        .poolProps = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                      .location = {CU_MEM_LOCATION_TYPE_DEVICE, work.device}},
        .bytesize = work.memory->size,
        .dptr = work.memory->address};
  });
}

CUresult cuGraphMemFreeNodeGetParams(CUgraphNode node, CUdeviceptr* result) {
  return get<FreeWork>(node, result, [](const FreeWork& work) { return work.address; });
}

CUresult cuGraphKernelNodeGetAttribute(CUgraphNode node, CUkernelNodeAttrID id,
                                       CUkernelNodeAttrValue* result) {
  return get<KernelWork>(node, result, [&](KernelWork& work) {
    CUkernelNodeAttrValue value = work.attributes[id];
    const ipc::LaunchShape& shape = work.shape;
    if (id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) value.cooperative = shape.cooperative;
    if (id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      value.clusterDim = {shape.cluster[0], shape.cluster[1], shape.cluster[2]};
    return value;
  });
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID id,
                                       const CUkernelNodeAttrValue* value) {
  const Lock lock(graph_mutex());
  auto& work = work_of<KernelWork>(node_of(node));
  apply_attribute(work.shape, id, at(value));
  work.attributes[id] = *value;
  return kOk;
}

CUresult cuGraphKernelNodeCopyAttributes(CUgraphNode to, CUgraphNode from) {
  const Lock lock(graph_mutex());
  auto& target = work_of<KernelWork>(node_of(to));
  const auto& source = work_of<KernelWork>(node_of(from));
  target.attributes = source.attributes;
  target.shape.cluster = source.shape.cluster;
  target.shape.cluster_policy = source.shape.cluster_policy;
  target.shape.cooperative = source.shape.cooperative;
  return kOk;
}

}  // namespace ctxbroker::cuda
