#include "broker/driver/host/hardware_queues.hpp"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "ipc/base/failure.hpp"

namespace ctxbroker::broker::host {
namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t kQueueDepth = 4096;

std::atomic<int> fault_signal = 0;
std::mutex stall_mutex;
thread_local bool runs_tasks = false;
std::array<struct sigaction, NSIG> earlier_actions;

void on_crash(int number) {
  if (!runs_tasks) {
    sigaction(number, &earlier_actions[number], nullptr);
    raise(number);
    return;
  }
  fault_signal = number;
  for (;;) pause();  // The worker is ended as soon as a session notices.
}

}  // namespace

void check_for_fault() {
  if (const int number = fault_signal; number != 0) {
    if (number == SIGABRT) throw ipc::Failure(ipc::Code::kAssert, "device-side assert triggered");
    throw ipc::Failure(ipc::Code::kIllegalAddress, number == SIGSEGV || number == SIGBUS
                                                       ? "an illegal memory access"
                                                       : strsignal(number));
  }
}

Queue::~Queue() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  has_task_.notify_one();
  if (fault_signal != 0) _exit(1);  // The crashed thread cannot be joined.
  if (thread_.joinable()) thread_.join();
}

std::uint64_t Queue::push(std::function<void()> task) {
  if (const std::uint64_t pushed = pushed_; pushed >= kQueueDepth) wait_for(pushed - kQueueDepth);
  check_for_fault();
  const std::scoped_lock lock(stall_mutex, mutex_);
  if (!thread_.joinable()) thread_ = std::thread([this] { run(); });
  tasks_.push_back(std::move(task));
  has_task_.notify_one();
  return ++pushed_;
}

void Queue::wait_for(std::uint64_t task) {
  if (reached(task)) return;
  std::unique_lock lock(mutex_);
  // A signal handler cannot notify, so a fault is found by looking.
  while (!reached(task) && fault_signal == 0) {
    awaited_ = std::min(awaited_, task);
    progressed_.wait_for(lock, 20ms);
  }
}

void Queue::run() {
  runs_tasks = true;
  std::unique_lock lock(mutex_);
  for (;;) {
    has_task_.wait(lock, [&] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    if (fault_signal == 0) task();
    lock.lock();
    if (++finished_ < awaited_) continue;
    awaited_ = ~0ULL;
    progressed_.notify_all();
  }
}

Queues::Queues() {
  static std::once_flag once;
  std::call_once(once, [] {
    struct sigaction action {};
    action.sa_handler = on_crash;
    for (const int number : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT}) {
      sigaction(number, &action, &earlier_actions[number]);
    }
  });
}

void Queues::stall() {
  const std::lock_guard lock(stall_mutex);
  for (Queue& queue : queues_) queue.wait_for(queue.last());
}

}  // namespace ctxbroker::broker::host
