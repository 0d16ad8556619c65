#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <utility>

namespace ctxbroker::broker::remote {

/// One broker's share of an order that all brokers agree on (Skeen's algorithm). Each broker of a
/// job proposes a counter, the largest wins, and ties go by id. A job is released once it is
/// decided and nothing undecided can still come before it. Used by one thread.
template <class Id, class Job>
class TotalOrder {
 public:
  explicit TotalOrder(std::function<void(Job)> release) : release_(std::move(release)) {}

  /// Returns this broker's counter. Later jobs wait until decide() or withdraw(), so those must not
  /// depend on any job.
  [[nodiscard]] std::uint64_t propose(const Id& id, Job job) {
    waiting_.emplace(std::pair(++clock_, id), Entry{std::move(job)});
    return clock_;
  }

  void decide(const Id& id, std::uint64_t proposed, std::uint64_t largest) {
    clock_ = std::max(clock_, largest);
    auto node = waiting_.extract({proposed, id});
    node.key().first = largest;
    node.mapped().decided = true;
    waiting_.insert(std::move(node));
    release_decided();
  }

  /// For a job that is not decided.
  void withdraw(const Id& id, std::uint64_t proposed) {
    waiting_.erase({proposed, id});
    release_decided();
  }

 private:
  struct Entry {
    Job job;
    bool decided = false;
  };

  void release_decided() {
    while (!waiting_.empty() && waiting_.begin()->second.decided) {
      release_(std::move(waiting_.extract(waiting_.begin()).mapped().job));
    }
  }

  std::function<void(Job)> release_;
  std::map<std::pair<std::uint64_t, Id>, Entry> waiting_;
  std::uint64_t clock_ = 0;
};

}  // namespace ctxbroker::broker::remote
