#pragma once

#include "broker/driver/cuda/context.hpp"
#include "broker/driver/cuda/pinned_ranges.hpp"
#include "broker/driver/cuda/streams.hpp"

namespace ctxbroker::broker::cuda {

[[nodiscard]] CUDA_MEMCPY3D describe(const ipc::Box& box);

/// Throws what the driver has against a graph of this one launch, under the settings that the
/// CUfunction has now.
void try_as_graph(const KernelLaunch& launch, bool instantiate);

/// A CUgraph, built node by node, and its CUgraphExec. Capturing a stream instead would be open to
/// what other clients do meanwhile.
class NativeGraph {
 public:
  NativeGraph(const GraphDescription& description, CUcontext context, const PinnedRanges& pinned);

  void instantiate();
  /// Changes a node of the instantiated graph. Returns false if the driver cannot do that in place.
  [[nodiscard]] bool update(std::uint32_t index, const NodeWork& work);

  [[nodiscard]] CUgraphExec executable() const { return executable_.get(); }

 private:
  struct Destroy {
    void operator()(CUgraph graph) const { api().cuGraphDestroy(graph); }
    void operator()(CUgraphExec executable) const { api().cuGraphExecDestroy(executable); }
  };
  /// The kind of a copy or a fill that has become several nodes.
  static constexpr std::size_t kNoKind = std::variant_npos;
  struct Node {
    CUgraphNode handle;
    std::size_t kind;             // The index of the NodeWork that it was made with.
    ipc::LaunchShape attributes;  // Of a kernel, with no sizes.
    bool enabled = true;
  };

  [[nodiscard]] bool is_split(const NodeWork& work) const;
  void create_conditions(std::span<const ipc::Condition> conditions);
  [[nodiscard]] CUgraphNode add(const NodeWork& work, CUgraph body,
                                std::span<const CUgraphNode> after);

  CUcontext context_;
  const PinnedRanges& pinned_;
  std::unique_ptr<CUgraph_st, Destroy> graph_;
  std::unique_ptr<CUgraphExec_st, Destroy> executable_;
  std::vector<CUgraph> bodies_;  // The first is graph_, which owns the others.
  std::vector<Node> nodes_;
};

/// Updates its real graph in place, and builds it anew when the driver cannot. A kernel's node runs
/// in the context that was current when it was added.
class Graph : public DriverGraph {
 public:
  Graph(GraphDescription description, std::shared_ptr<Context> context, const PinnedRanges& pinned,
        const Streams& streams);

  void update(std::uint32_t node, NodeWork work) override;
  /// With every update so far.
  [[nodiscard]] CUgraphExec executable();

 private:
  void build();
  void replace_copy_within_host(NodeWork& work);

  GraphDescription description_;
  std::shared_ptr<Context> context_;
  const PinnedRanges& pinned_;
  const Streams& streams_;
  std::unique_ptr<DriverFunction> copy_kernel_;
  std::unique_ptr<NativeGraph> native_;
  bool outdated_ = false;
};

}  // namespace ctxbroker::broker::cuda
