#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_set>
#include <vector>

#include "broker/shared.hpp"
#include "ipc/admin.hpp"

namespace ctxbroker::broker {

/// Who a session's client is, on what terms it is served, and what it is doing. The session's
/// thread writes all this, and any thread may read it.
class Tenant : public Scheduler::Observer {
 public:
  /// Throws kProtocol for terms that no client asks for.
  Tenant(Shared& shared, std::uint64_t number, pid_t pid, const ipc::Hello& hello,
         std::shared_ptr<Mailbox> mailbox);

  /// Such as "pid 4242 (python)".
  [[nodiscard]] const std::string& process() const { return process_; }
  [[nodiscard]] std::string name() const {
    return ipc::text("session ", facts_.session, " of ", process_);
  }
  [[nodiscard]] const std::shared_ptr<Mailbox>& mailbox() const { return mailbox_; }
  [[nodiscard]] const std::shared_ptr<Account>& account() const { return account_; }
  [[nodiscard]] std::uint64_t memory_bytes() const { return memory_bytes_; }
  /// The real priority of a stream for which the client asks `wanted`.
  [[nodiscard]] int stream_priority(int wanted) const;

  void publish(ipc::Slot slot, std::uint64_t completed, std::uint64_t stalled) override;
  void note_streams(bool running, bool parked) override;

  /// A copy of a kernel's name that lives as long as this does.
  [[nodiscard]] const std::string* remember(const std::string& kernel);
  /// `kernel` comes from remember(), and is null for a graph.
  void note_launch(const std::string* kernel) {
    const std::uint64_t launches = launches_.load(std::memory_order_relaxed);
    if (launches != launches_when_idle_ && kernel != kernel_.load(std::memory_order_relaxed)) {
      several_kernels_.store(true, std::memory_order_relaxed);
    }
    kernel_.store(kernel, std::memory_order_release);
    launches_.store(launches + 1, std::memory_order_relaxed);
  }
  void note_device(std::uint8_t ordinal);
  void note_rank(const std::shared_ptr<Communicator>& communicator, std::uint32_t rank);

  /// Around a call. Compiling or loading code can take long, and no progress is seen meanwhile.
  void note_call(bool begins) {
    calling_.store(begins, std::memory_order_relaxed);
    if (!begins) note_progress();
  }
  [[nodiscard]] bool calling() const { return calling_; }

  /// Whether it has work on the GPU that is not known to have finished.
  [[nodiscard]] bool running() const { return running_; }
  /// Grows whenever one of its streams is seen to move on, or a call ends.
  [[nodiscard]] std::uint64_t progress() const { return progress_; }
  /// Such as "kernel saxpy of pid 4242 (python)", as far as the running work is known.
  [[nodiscard]] std::string describe_work() const;
  [[nodiscard]] ipc::ClientReport report() const;

  enum class QueueWait { kNone, kForRoom, kForTensor };
  std::atomic<QueueWait> queue_wait = QueueWait::kNone;  ///< As of its last push or pop.
  std::atomic<std::uint64_t> pinned_bytes = 0;
  std::atomic<std::uint64_t> refused_calls = 0;

 private:
  struct Rank {
    std::weak_ptr<Communicator> communicator;
    std::uint32_t number;
  };

  void note_progress() {
    progress_.store(progress_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }
  [[nodiscard]] std::string waiting_for() const;

  const std::shared_ptr<Mailbox> mailbox_;
  const ipc::Clock::time_point start_ = ipc::Clock::now();
  const int greatest_priority_;
  const std::uint64_t memory_bytes_;
  const std::string process_;
  const std::shared_ptr<Account> account_;

  std::atomic<bool> running_ = false;
  std::atomic<bool> calling_ = false;
  std::atomic<bool> parked_ = false;
  std::atomic<std::uint64_t> progress_ = 0;
  std::atomic<std::uint64_t> launches_ = 0;
  std::atomic<std::uint64_t> launches_when_idle_ = 0;
  std::atomic<const std::string*> kernel_ = nullptr;
  std::atomic<bool> several_kernels_ = false;
  std::unordered_set<std::string> kernel_names_;

  mutable std::mutex mutex_;  // Guards the rest, but for the fields of `facts_` that never change.
  ipc::ClientReport facts_;
  std::vector<Rank> ranks_;
};

}  // namespace ctxbroker::broker
