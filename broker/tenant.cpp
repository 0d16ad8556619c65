#include "broker/tenant.hpp"

#include <cxxabi.h>

#include <cstdlib>

namespace ctxbroker::broker {
namespace {

std::shared_ptr<Account> open_account(Shared& shared, const ipc::JobTerms& job) {
  std::vector<std::shared_ptr<Account>> parents;
  for (const ipc::MemoryLimit& limit : job.limits) {
    if (limit.key.empty()) continue;
    const std::uint64_t bytes = limit.on(shared.driver.device().memory_bytes);
    auto account = shared.limits.find_or_add({limit.key.get(), bytes},
                                             [&] { return std::make_shared<Account>(bytes); });
    if (std::ranges::count(parents, account) == 0) parents.push_back(std::move(account));
  }
  parents.push_back(shared.account);
  return std::make_shared<Account>(std::move(parents));
}

std::string readable(const std::string& symbol) {
  // The demangler's time and stack grow fast with the length, and it reads "f" as "float".
  const bool mangled = symbol.starts_with("_Z") && symbol.size() < 1000;
  const std::unique_ptr<char, void (*)(void*)> plain(
      mangled ? abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr) : nullptr,
      std::free);
  return ipc::printable(plain ? plain.get() : symbol, 160);
}

}  // namespace

Tenant::Tenant(Shared& shared, std::uint64_t number, pid_t pid, const ipc::Hello& hello,
               std::shared_ptr<Mailbox> mailbox)
    : mailbox_(std::move(mailbox)),
      greatest_priority_(shared.driver.device().greatest_priority),
      memory_bytes_(hello.job.memory_on(shared.driver.device().memory_bytes)),
      process_(ipc::text("pid ", pid, " (", ipc::printable(hello.names.name.get()), ')')),
      account_(open_account(shared, hello.job)),
      facts_{.session = number,
             .pid = pid,
             .priority = hello.job.priority,
             .names = hello.names,
             .job = hello.job.id} {
  if (hello.job.priority > ipc::Priority::kHigh) {
    throw Failure(Code::kProtocol, "it asks for a priority that does not exist");
  }
}

// Of the six levels that GPUs have, low jobs get one, normal ones three, and high ones two.
int Tenant::stream_priority(int wanted) const {
  const int high = greatest_priority_ - greatest_priority_ / 4;
  const int best_normal = std::min(high + 1, 0);
  wanted = std::clamp(wanted, greatest_priority_, 0);
  switch (facts_.priority) {
    case ipc::Priority::kLow:
      return 0;
    case ipc::Priority::kHigh:
      return std::max(high + wanted, greatest_priority_);
    default:
      return std::max(wanted - 1, best_normal);
  }
}

void Tenant::publish(ipc::Slot slot, std::uint64_t completed, std::uint64_t stalled) {
  mailbox_->publish(slot, completed, stalled);
  note_progress();
}

void Tenant::note_streams(bool running, bool parked) {
  running_.store(running, std::memory_order_relaxed);
  parked_.store(parked, std::memory_order_relaxed);
  if (running) return;
  launches_when_idle_.store(launches_.load(std::memory_order_relaxed), std::memory_order_relaxed);
  several_kernels_.store(false, std::memory_order_relaxed);
}

const std::string* Tenant::remember(const std::string& kernel) {
  constexpr std::size_t kMaxNames = 1 << 16;
  const bool room = kernel_names_.size() < kMaxNames || kernel_names_.contains(kernel);
  return &*kernel_names_.insert(room ? kernel : "?").first;
}

void Tenant::note_device(std::uint8_t ordinal) {
  const std::lock_guard lock(mutex_);
  facts_.devices.set(ordinal);
}

void Tenant::note_rank(const std::shared_ptr<Communicator>& communicator, std::uint32_t rank) {
  const std::lock_guard lock(mutex_);
  if (ranks_.size() == ranks_.capacity()) {
    std::erase_if(ranks_, [](const Rank& old) { return old.communicator.expired(); });
  }
  ranks_.push_back({communicator, rank});
}

std::string Tenant::describe_work() const {
  if (launches_ == launches_when_idle_) return "a copy, a fill or a collective of " + process_;
  const std::string* const kernel = kernel_.load(std::memory_order_acquire);
  const std::string latest = kernel != nullptr ? "kernel " + readable(*kernel) : "a graph";
  if (!several_kernels_) return ipc::text(latest, " of ", process_);
  return ipc::text("the work of ", process_, ", up to ", latest);
}

std::string Tenant::waiting_for() const {
  std::unique_lock lock(mutex_);
  const std::vector<Rank> ranks = ranks_;
  lock.unlock();
  for (const Rank& rank : ranks) {
    const std::shared_ptr<Communicator> communicator = rank.communicator.lock();
    std::string words = communicator ? communicator->describe_wait(rank.number) : "";
    if (!words.empty()) return words;
  }
  if (parked_) return "an event or a host function";
  if (mailbox_->control().sleepers.load() == 0) return "";
  if (calling_) return "the driver, which may be compiling or waiting for running kernels";
  if (running_) return "the GPU";
  if (queue_wait == QueueWait::kNone) return "the broker";
  return queue_wait == QueueWait::kForRoom ? "room in a tensor queue" : "a tensor from a queue";
}

ipc::ClientReport Tenant::report() const {
  std::unique_lock lock(mutex_);
  ipc::ClientReport report = facts_;
  lock.unlock();
  report.running = running_;
  report.waiting_for.set(waiting_for());
  report.device_bytes = account_->bytes();
  report.pinned_bytes = pinned_bytes;
  if (const Account* const job = account_->tightest()) {
    report.limit_bytes = job->limit();
    report.limited_bytes = job->bytes();
  }
  report.launches = launches_;
  report.refused_calls = refused_calls;
  report.milliseconds = static_cast<std::uint64_t>(
      std::chrono::duration_cast<std::chrono::milliseconds>(ipc::Clock::now() - start_).count());
  return report;
}

}  // namespace ctxbroker::broker
