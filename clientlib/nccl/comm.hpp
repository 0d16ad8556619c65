#pragma once

#include <nccl.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "clientlib/cuda/entry/interop.hpp"
#include "clientlib/nccl/errors.hpp"
#include "clientlib/nccl/split.hpp"

namespace ctxbroker::nccl {

/// What an ncclComm_t stands for: a rank, perhaps still on its way into its communicator.
/// Thread-safe. It has no thread: whoever polls or waits for one rank moves all origins on.
class Comm {
 public:
  /// Starts to join.
  Comm(cuda::Binding device, bool blocking, const Place& place);
  /// Joins when the origin is done.
  Comm(cuda::Binding device, bool blocking, std::shared_ptr<Origin> origin);

  /// Keeps `comm` until remove().
  [[nodiscard]] static ncclComm_t add(const std::shared_ptr<Comm>& comm);
  /// Throws kInvalidValue for a handle that is not live.
  [[nodiscard]] static std::shared_ptr<Comm> find(ncclComm_t handle);
  /// Does nothing if another thread has removed it.
  static void remove(ncclComm_t handle);

  [[nodiscard]] const cuda::Binding& device() const { return device_; }
  [[nodiscard]] bool blocking() const { return blocking_; }

  /// Whether nothing is in progress. Throws this rank's first error.
  [[nodiscard]] bool poll();
  /// Waits until all ranks have joined. Throws if they never will.
  std::shared_ptr<core::Communicator> joined();
  /// As joined(), for a new operation. Throws kMismatch if the rank is revoked or suspended.
  std::shared_ptr<core::Communicator> usable();

  /// Posts this rank's part, and is in progress for as long as the result lives.
  [[nodiscard]] std::shared_ptr<Split> split(int color, int key);
  /// This rank's place among the others. Throws kInvalidValue for a bad list.
  [[nodiscard]] Place place_without(std::span<const int> excluded);
  /// The id of the communicator that the next place_among() joins. Every rank gets the same.
  [[nodiscard]] core::UniqueId growth_id();
  /// This rank's place once new ranks have made it `size`. Throws kInvalidValue if that is smaller,
  /// or if `given` is another id than growth_id().
  [[nodiscard]] Place place_among(int size, const std::optional<core::UniqueId>& given);

  /// Waits for this rank's operations, or, if it does not block, is in progress until they end.
  void finalize();
  /// Waits for this rank's operations. If one has failed, it aborts, and then throws the cause,
  /// unless the program has been told of that or has itself ended the rank's operations.
  void finish();
  void abort();
  /// Aborts, but has no error afterwards. Throws kInvalidValue the second time.
  void revoke();

  /// Waits for this rank's operations first. Throws kMismatch if it is in that state already.
  void set_suspended(bool suspended);
  [[nodiscard]] bool suspended() const { return suspended_; }

  /// `scaling` has an element and a scale. The result is a new number for fold().
  [[nodiscard]] ncclRedOp_t add_scaled_sum(const ipc::Operation& scaling);
  void remove_scaled_sum(ncclRedOp_t op);
  /// Sets the operation's fold and scale.
  void fold(ipc::Operation& operation, ncclRedOp_t op);

 private:
  static void advance_origins();
  void advance_origin();
  void wait_for_operations();
  /// The rank, or null while the origin is not done.
  [[nodiscard]] std::shared_ptr<core::Communicator> rank();
  [[nodiscard]] bool is_complete();

  const cuda::Binding device_;
  const bool blocking_;
  const std::chrono::milliseconds timeout_;
  const core::Clock::time_point deadline_ = core::deadline_after(timeout_);
  std::atomic<bool> complete_ = false;
  std::atomic<bool> revoked_ = false;
  std::atomic<bool> suspended_ = false;
  std::atomic<bool> aborted_ = false;
  std::atomic<bool> failure_is_known_ = false;  // To the program.
  std::atomic<std::uint32_t> growths_ = 0;

  std::mutex mutex_;
  std::shared_ptr<Origin> origin_;
  std::shared_ptr<core::Communicator> rank_;
  std::optional<Failure> failure_;  // Of the joining.
  std::weak_ptr<Split> last_split_;
  std::vector<core::Point> unfinished_;
  std::map<std::vector<std::uint32_t>, std::uint32_t> shrinks_;  // Counted by their survivors.
  std::map<int, ipc::Operation> scaled_sums_;
  int next_scaled_sum_ = ncclNumOps;
};

}  // namespace ctxbroker::nccl
