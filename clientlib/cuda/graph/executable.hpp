#pragma once

#include <map>
#include <memory>
#include <set>
#include <variant>
#include <vector>

#include "clientlib/core/event.hpp"
#include "clientlib/cuda/graph/graph.hpp"

namespace ctxbroker::cuda {

/// A snapshot of a graph, ready to launch. Its fields need graph_mutex().
///
/// Each run of nodes that the broker can do alone becomes one real graph there. The nodes between
/// such runs (host functions, events, collectives, copies of pageable memory) are queued from here.
class Executable {
 public:
  Executable(const Graph& source, cuuint64_t instantiation_flags) : flags(instantiation_flags) {
    replace(source);
  }

  /// Takes a new snapshot. The nodes of the first are still known by their place in the order.
  void replace(const Graph& source);
  [[nodiscard]] const Graph& graph() const { return *graph_; }

  /// The snapshot's node for one of the first graph. Whoever changes it must call changed().
  [[nodiscard]] Node& twin_of(CUgraphNode original);
  void changed() { plan_.reset(); }

  /// Builds the real graphs in this context's broker, unless they are there.
  void prepare(Context& context);
  /// Takes the mutex itself.
  void launch(Stream& stream);

  const cuuint64_t flags;
  std::set<std::size_t> disabled;  ///< By place.
  [[nodiscard]] std::size_t place_of(CUgraphNode original) const;

 private:
  struct Plan;

  GraphRef graph_;
  std::map<std::uint64_t, std::size_t> places_;
  std::shared_ptr<Plan> plan_;

  std::mutex launch_mutex_;
  std::unique_ptr<core::Event> last_launch_;
};

}  // namespace ctxbroker::cuda
