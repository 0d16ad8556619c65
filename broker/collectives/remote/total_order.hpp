#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <utility>

namespace ctxbroker::broker::remote {

/// One broker's share of an order that all brokers agree on (Skeen's algorithm). Each broker of a
/// task proposes a counter, the largest wins, and ties go by id. A task gets its turn once it is
/// decided and nothing undecided can still come before it. Used by one thread.
template <class Id, class Task>
class TotalOrder {
 public:
  explicit TotalOrder(std::function<void(Task)> on_turn) : on_turn_(std::move(on_turn)) {}

  /// Returns this broker's counter. Later tasks wait until decide() or withdraw(), so those must
  /// not depend on any task.
  [[nodiscard]] std::uint64_t propose(const Id& id, Task task) {
    waiting_.emplace(std::pair(++clock_, id), Entry{std::move(task)});
    return clock_;
  }

  void decide(const Id& id, std::uint64_t proposed, std::uint64_t largest) {
    clock_ = std::max(clock_, largest);
    auto node = waiting_.extract({proposed, id});
    node.key().first = largest;
    node.mapped().decided = true;
    waiting_.insert(std::move(node));
    run_decided();
  }

  /// For a task that is not decided.
  void withdraw(const Id& id, std::uint64_t proposed) {
    waiting_.erase({proposed, id});
    run_decided();
  }

 private:
  struct Entry {
    Task task;
    bool decided = false;
  };

  void run_decided() {
    while (!waiting_.empty() && waiting_.begin()->second.decided) {
      on_turn_(std::move(waiting_.extract(waiting_.begin()).mapped().task));
    }
  }

  std::function<void(Task)> on_turn_;
  std::map<std::pair<std::uint64_t, Id>, Entry> waiting_;
  std::uint64_t clock_ = 0;
};

}  // namespace ctxbroker::broker::remote
