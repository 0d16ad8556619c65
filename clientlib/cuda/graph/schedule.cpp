#include "clientlib/cuda/graph/schedule.hpp"

#include <algorithm>
#include <map>
#include <set>

namespace ctxbroker::cuda {
namespace {

/// Sets of client nodes, each kept once and known by a number. Number 0 is the empty set.
class NodeSets {
 public:
  NodeSets() { intern({}); }

  std::size_t with(std::size_t set, std::size_t member) {
    Bits bits = *sets_[set];
    bits.resize(std::max(bits.size(), member / 64 + 1));
    bits[member / 64] |= std::uint64_t{1} << member % 64;
    return intern(std::move(bits));
  }

  std::size_t unite(std::size_t first, std::size_t second) {
    if (first == second || first == 0 || second == 0) return std::max(first, second);
    Bits bits = *sets_[first];
    const Bits& more = *sets_[second];
    bits.resize(std::max(bits.size(), more.size()));
    for (std::size_t word = 0; word < more.size(); ++word) bits[word] |= more[word];
    return intern(std::move(bits));
  }

 private:
  using Bits = std::vector<std::uint64_t>;

  std::size_t intern(Bits bits) {
    const auto [entry, added] = numbers_.try_emplace(std::move(bits), sets_.size());
    if (added) sets_.push_back(&entry->first);
    return entry->second;
  }

  std::map<Bits, std::size_t> numbers_;
  std::vector<const Bits*> sets_;
};

/// For each node, the client nodes among it and its ancestors, and among it and its descendants.
/// Nodes with the same pair make one step. Such steps form no cycle, as the first set only grows
/// along an edge and the second only shrinks; and a client node is alone, as it is in both.
std::vector<std::pair<std::size_t, std::size_t>> surrounding_client_nodes(
    std::span<const NodeToSchedule> nodes) {
  NodeSets sets;
  std::vector<std::pair<std::size_t, std::size_t>> around(nodes.size());
  std::size_t client_nodes = 0;
  for (std::size_t index = 0; index < nodes.size(); ++index) {
    std::size_t& before = around[index].first;
    for (const std::uint32_t earlier : nodes[index].after)
      before = sets.unite(before, around[earlier].first);
    if (nodes[index].is_client_node) before = sets.with(before, client_nodes++);
  }
  for (std::size_t index = nodes.size(); index-- > 0;) {
    std::size_t& later = around[index].second;
    if (nodes[index].is_client_node) later = sets.with(later, --client_nodes);
    for (const std::uint32_t earlier : nodes[index].after)
      around[earlier].second = sets.unite(around[earlier].second, later);
  }
  return around;
}

struct Group {
  std::vector<std::uint32_t> nodes;
  std::set<std::size_t> after;
  std::vector<std::size_t> dependents;
};

/// In the order of their first nodes.
std::vector<Group> group_nodes(std::span<const NodeToSchedule> nodes) {
  const auto around = surrounding_client_nodes(nodes);
  std::map<std::pair<std::size_t, std::size_t>, std::size_t> numbers;
  std::vector<Group> groups;
  for (std::uint32_t index = 0; index < nodes.size(); ++index) {
    const auto [entry, added] = numbers.try_emplace(around[index], groups.size());
    if (added) groups.emplace_back();
    const std::size_t own = entry->second;
    groups[own].nodes.push_back(index);
    for (const std::uint32_t earlier : nodes[index].after) {
      const std::size_t other = numbers.at(around[earlier]);
      if (other != own && groups[own].after.insert(other).second)
        groups[other].dependents.push_back(own);
    }
  }
  return groups;
}

/// Gives each step a stream whose work it has to follow anyway, and the fewest waits.
class StreamChooser {
 public:
  /// `after` holds results of earlier calls.
  std::size_t add(std::vector<std::uint32_t> nodes, std::vector<std::size_t> after) {
    if (after.empty()) after = {0};
    return place(std::move(nodes), choose_stream(after), after);
  }

  std::vector<Step> finish() {
    place({}, 0, last_steps_);
    return std::move(steps_);
  }

 private:
  /// By stream, 1 more than the latest of its steps that is known to have finished.
  using Reached = std::vector<std::size_t>;

  static void merge(Reached& into, const Reached& more) {
    into.resize(std::max(into.size(), more.size()));
    for (std::size_t i = 0; i < more.size(); ++i) into[i] = std::max(into[i], more[i]);
  }

  [[nodiscard]] bool covers(const Reached& reached, std::size_t step) const {
    return steps_[step].stream < reached.size() && reached[steps_[step].stream] > step;
  }

  [[nodiscard]] std::size_t choose_stream(const std::vector<std::size_t>& after) const {
    Reached reached;
    for (const std::size_t step : after) merge(reached, reached_[step]);
    std::size_t chosen = last_steps_.size();
    for (std::size_t stream = 0; stream < last_steps_.size(); ++stream) {
      if (std::ranges::count(after, last_steps_[stream]) > 0) return stream;
      if (covers(reached, last_steps_[stream])) chosen = std::min(chosen, stream);
    }
    return chosen < kMaxGraphStreams ? chosen : steps_.size() % kMaxGraphStreams;
  }

  std::size_t place(std::vector<std::uint32_t> nodes, std::size_t stream,
                    std::vector<std::size_t> after) {
    const std::size_t own = steps_.size();
    Step step{std::move(nodes), stream};
    Reached reached = stream < last_steps_.size() ? reached_[last_steps_[stream]] : Reached();
    std::ranges::sort(after, std::greater());  // A later step may cover an earlier one.
    for (const std::size_t earlier : after) {
      if (covers(reached, earlier)) continue;
      step.waits.push_back(earlier);
      steps_[earlier].awaited = true;
      merge(reached, reached_[earlier]);
    }
    reached.resize(std::max(reached.size(), stream + 1));
    reached[stream] = own + 1;
    last_steps_.resize(std::max(last_steps_.size(), stream + 1));
    last_steps_[stream] = own;
    reached_.push_back(std::move(reached));
    steps_.push_back(std::move(step));
    return own;
  }

  std::vector<Step> steps_{Step()};
  std::vector<Reached> reached_{Reached{1}};  // By step, at its end.
  std::vector<std::size_t> last_steps_{0};    // By stream.
};

}  // namespace

std::vector<Step> schedule(std::span<const NodeToSchedule> nodes) {
  std::vector<Group> groups = group_nodes(nodes);
  // The broker's work goes first, as queuing a client node can block.
  std::set<std::pair<bool, std::size_t>> ready;
  const auto make_ready = [&](std::size_t group) {
    ready.emplace(nodes[groups[group].nodes[0]].is_client_node, group);
  };
  std::vector<std::vector<std::size_t>> steps_before(groups.size());
  for (std::size_t group = 0; group < groups.size(); ++group) {
    if (groups[group].after.empty()) make_ready(group);
  }
  StreamChooser chooser;
  while (!ready.empty()) {
    const std::size_t group = ready.extract(ready.begin()).value().second;
    const std::size_t step = chooser.add(std::move(groups[group].nodes), steps_before[group]);
    for (const std::size_t dependent : groups[group].dependents) {
      steps_before[dependent].push_back(step);
      if (steps_before[dependent].size() == groups[dependent].after.size()) make_ready(dependent);
    }
  }
  return chooser.finish();
}

}  // namespace ctxbroker::cuda
