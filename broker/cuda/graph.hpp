#pragma once

#include "broker/cuda/api.hpp"
#include "broker/driver.hpp"

namespace ctxbroker::broker::cuda {

[[nodiscard]] CUDA_MEMCPY3D describe(const ipc::Box& box);

/// Built node by node. Capturing a stream instead would be open to what other clients do meanwhile.
class Graph : public DriverGraph {
 public:
  explicit Graph(CUcontext context);
  Graph(const Graph&) = delete;
  ~Graph() override;

  void add_node(std::span<const std::uint32_t> dependencies,
                const std::function<void()>& give) override;
  void finish() override;
  void update(std::uint32_t node, DriverFunction& function, const ipc::LaunchShape& shape,
              Bytes parameters) override;

  void launch(DriverFunction& function, const ipc::LaunchShape& shape, Bytes parameters) override;
  void copy(Address to, Address from, std::uint64_t size) override;
  void copy(const ipc::Box& box) override;
  void fill(const ipc::Fill& fill) override;

  [[nodiscard]] CUgraphExec executable() const { return executable_; }

 private:
  template <class Add, class... Arguments>
  void add(Add function, Arguments... arguments) {
    check(
        function(&nodes_.back(), graph_, dependencies_.data(), dependencies_.size(), arguments...),
        "add a node to a graph");
  }

  CUcontext context_;
  CUgraph graph_ = nullptr;
  CUgraphExec executable_ = nullptr;
  std::vector<CUgraphNode> nodes_;
  std::vector<CUgraphNode> dependencies_;  // Of the node being added.
};

}  // namespace ctxbroker::broker::cuda
