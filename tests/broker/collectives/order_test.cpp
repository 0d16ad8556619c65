// The total order, with its messages delayed at random.
#include <gtest/gtest.h>

#include <deque>
#include <random>
#include <vector>

#include "broker/collectives/remote/total_order.hpp"

namespace ctxbroker::broker::remote {
namespace {

constexpr int kBrokers = 5;
constexpr int kJobs = 40;

class Simulation {
 public:
  explicit Simulation(unsigned seed) : random_(seed) {
    for (std::deque<int>& released : released_) {
      orders_.emplace_back([&released](int job) { released.push_back(job); });
    }
    for (int job = 0; job < kJobs; ++job) {
      jobs_[job].vetoed = random_() % 8 == 0;
      for (int broker = 0; broker < kBrokers; ++broker) {
        if (random_() % 2 != 0) continue;
        jobs_[job].brokers.push_back(broker);
        events_.emplace_back([=, this] { propose(job, broker); });
      }
    }
    while (!events_.empty()) {
      std::swap(events_[random_() % events_.size()], events_.back());
      const std::function<void()> event = std::move(events_.back());
      events_.pop_back();
      event();
    }
  }

  /// Runs each job once it is first in line on all its brokers. Returns whether all ran.
  [[nodiscard]] bool runs_to_the_end() {
    for (int round = 0; round < kJobs; ++round) {
      for (int job = 0; job < kJobs; ++job) {
        const auto is_next = [&](int broker) {
          return !released_[broker].empty() && released_[broker].front() == job;
        };
        if (!std::ranges::all_of(jobs_[job].brokers, is_next)) continue;
        for (const int broker : jobs_[job].brokers) released_[broker].pop_front();
        jobs_[job].ran = true;
      }
    }
    return std::ranges::all_of(
        jobs_, [](const Job& job) { return job.brokers.empty() || job.ran != job.vetoed; });
  }

 private:
  struct Job {
    std::vector<int> brokers;
    std::map<int, std::uint64_t> counters;
    std::uint64_t largest = 0;
    bool vetoed = false, ran = false;
  };

  void propose(int id, int proposer) {
    Job& job = jobs_[id];
    job.largest = std::max(job.largest, job.counters[proposer] = orders_[proposer].propose(id, id));
    if (job.counters.size() < job.brokers.size()) return;
    for (const int broker : job.brokers) {
      events_.emplace_back([=, this, &job] {
        if (job.vetoed) return orders_[broker].withdraw(id, job.counters[broker]);
        orders_[broker].decide(id, job.counters[broker], job.largest);
      });
    }
  }

  std::mt19937 random_;
  std::array<std::deque<int>, kBrokers> released_;
  std::vector<TotalOrder<int, int>> orders_;
  std::array<Job, kJobs> jobs_;
  std::vector<std::function<void()>> events_;
};

TEST(TotalOrders, NeverLeaveBrokersWaitingForEachOther) {
  for (unsigned seed = 0; seed < 300; ++seed)
    ASSERT_TRUE(Simulation(seed).runs_to_the_end()) << seed;
}

}  // namespace
}  // namespace ctxbroker::broker::remote
