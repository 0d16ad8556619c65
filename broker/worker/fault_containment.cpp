#include "broker/worker/fault_containment.hpp"

namespace ctxbroker::broker {

using namespace std::chrono_literals;
using ipc::Clock;

FaultContainment::FaultContainment(WorkerState& worker, Replace replace)
    : worker_(worker),
      replace_(std::move(replace)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void FaultContainment::contain(FailedAssert failed) {
  // Under the lock, so that no drain passes over a source whose assert is not on the list.
  std::unique_lock lock(mutex_);
  failed.hold = std::make_shared<std::pair<Lease, Lease>>(
      std::move(failed.hold), worker_.coordinator.excuse(*failed.work, failed.has_shared));
  failed_.push_back(std::move(failed));
  lock.unlock();
  add([this](const std::stop_token& stop) {
    if (const std::lock_guard again(mutex_); failed_.empty()) return;
    drain(stop, kPatience,
          [this](const std::string& obstacle) { return release_failed_threads(obstacle); });
  });
}

void FaultContainment::drain_for_replacement(Duration patience, Decide decide,
                                             std::stop_source cancel) {
  add([=, this, decide = std::move(decide)](const std::stop_token& stop) mutable {
    const std::stop_callback on_stop(stop, [&] { cancel.request_stop(); });
    if (!cancel.stop_requested()) drain(cancel.get_token(), patience, decide);
  });
}

void FaultContainment::add(Task task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  changed_.notify_one();
}

void FaultContainment::run(const std::stop_token& stop) {
  worker_.driver.bind_thread();
  thread_stop_ = stop;
  for (std::unique_lock lock(mutex_);
       changed_.wait(lock, stop, [&] { return !tasks_.empty(); }) && !stop.stop_requested();
       lock.lock()) {
    const Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task(stop);
  }
}

void FaultContainment::drain(const std::stop_token& stop, Duration patience, const Decide& decide) {
  const auto conclude = [&](const std::string& obstacle) {
    if (!decide(obstacle)) return;
    std::unique_lock lock(mutex_);
    changed_.wait(lock, thread_stop_, [] { return false; });
  };
  std::string obstacle = "other work";
  const DrainTerms terms{.purpose = DrainTerms::Purpose::kFault,
                         .deadline = Clock::now() + patience,
                         .stop = stop,
                         .on_long_wait = [&](const std::string& work) { obstacle = work; }};
  if (!worker_.coordinator.run_when_drained(terms, [&] { conclude(""); }) && !stop.stop_requested())
    conclude(obstacle);
}

bool FaultContainment::release_failed_threads(const std::string& obstacle) {
  std::unique_lock lock(mutex_);
  const auto failed = std::make_shared<std::vector<FailedAssert>>(std::exchange(failed_, {}));
  lock.unlock();
  std::vector<Lease> released;
  const auto replace = [&](const FailedAssert& cause) {
    abandoned_.insert(abandoned_.end(), released.begin(), released.end());
    abandoned_.push_back(failed);
    replace_(Code::kAssert, cause.cause);
    return true;
  };
  // What is queued behind the assert runs on garbage, which must not reach another session.
  for (const FailedAssert& each : *failed) {
    if (each.has_shared || !obstacle.empty()) return replace(each);
  }
  for (const FailedAssert& each : *failed) released.push_back(each.output->release());
  const Time deadline = Clock::now() + kLongestRelease;
  for (const FailedAssert& each : *failed) {
    for (; !each.work->drained(); std::this_thread::sleep_for(50us)) {
      if (Clock::now() >= deadline) return replace(each);
    }
  }
  released.clear();
  contained_ += failed->size();
  return false;
}

}  // namespace ctxbroker::broker
