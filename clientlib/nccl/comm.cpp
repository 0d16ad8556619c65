#include "clientlib/nccl/comm.hpp"

#include <cstdlib>

#include "ipc/commands/operation.hpp"
#include "util/setting.hpp"

namespace ctxbroker::nccl {
namespace {

using namespace std::chrono_literals;

struct Handles {
  std::mutex mutex;
  std::map<ncclComm_t, std::shared_ptr<Comm>> live;
  std::vector<std::weak_ptr<Comm>> with_origin;
};

/// Never destroyed, as programs make calls while they exit.
Handles& handles() {
  static Handles& all = *new Handles;
  return all;
}

std::chrono::milliseconds join_timeout() {
  const std::string setting(util::setting("CTXBROKER_JOIN_TIMEOUT"));
  if (setting.empty()) return 10min;
  char* end = nullptr;
  const double seconds = std::strtod(setting.c_str(), &end);
  if (*end == '\0' && seconds > 0 && seconds < 1e9) {
    return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
  }
  throw Failure(Code::kInvalidValue, "CTXBROKER_JOIN_TIMEOUT is '", ipc::printable(setting),
                "'; give a positive number of seconds");
}

}  // namespace

Comm::Comm(cuda::Binding device, bool blocking, const Place& place)
    : device_(std::move(device)),
      blocking_(blocking),
      timeout_(join_timeout()),
      rank_(std::make_shared<core::Communicator>(device_.session, place.id, place.rank,
                                                 place.size)) {}

Comm::Comm(cuda::Binding device, bool blocking, std::shared_ptr<Origin> origin)
    : device_(std::move(device)),
      blocking_(blocking),
      timeout_(join_timeout()),
      origin_(std::move(origin)) {}

ncclComm_t Comm::add(const std::shared_ptr<Comm>& comm) {
  const auto handle = reinterpret_cast<ncclComm_t>(comm.get());
  const std::lock_guard lock(handles().mutex);
  handles().live[handle] = comm;
  if (comm->origin_) handles().with_origin.push_back(comm);
  return handle;
}

std::shared_ptr<Comm> Comm::find(ncclComm_t handle) {
  const std::lock_guard lock(handles().mutex);
  if (const auto found = handles().live.find(handle); found != handles().live.end())
    return found->second;
  throw Failure(Code::kInvalidValue, "the communicator is null, or has been destroyed");
}

void Comm::remove(ncclComm_t handle) {
  std::unique_lock lock(handles().mutex);
  const auto removed = handles().live.extract(handle);
  lock.unlock();  // Leaving may wait for the broker.
}

void Comm::advance_origins() {
  std::vector<std::shared_ptr<Comm>> comms;
  {
    const std::lock_guard lock(handles().mutex);
    std::erase_if(handles().with_origin, [&](const std::weak_ptr<Comm>& entry) {
      const std::shared_ptr<Comm>& comm = comms.emplace_back(entry.lock());
      return !comm || comm->complete_;
    });
  }
  for (const std::shared_ptr<Comm>& comm : comms) {
    if (comm) comm->advance_origin();
  }
}

void Comm::advance_origin() {
  const std::lock_guard lock(mutex_);
  if (!origin_) return;
  try {
    if (!origin_->done()) {
      if (core::Clock::now() < deadline_) return;
      throw Failure(Code::kTimeout, origin_->delay(), " within ",
                    std::chrono::duration<double>(timeout_).count(), " s");
    }
    const Place place = origin_->place();
    origin_.reset();
    rank_ = std::make_shared<core::Communicator>(device_.session, place.id, place.rank, place.size);
  } catch (const Failure& failure) {
    failure_ = failure;
  }
  origin_.reset();
}

std::shared_ptr<core::Communicator> Comm::rank() {
  const std::lock_guard lock(mutex_);
  if (failure_) throw Failure(*failure_);
  return rank_;
}

bool Comm::is_complete() {
  if (complete_) return true;
  const std::shared_ptr<core::Communicator> own = rank();
  if (!own) return false;
  try {
    if (!own->poll()) {
      if (core::Clock::now() < deadline_) return false;
      own->wait_for_ranks(timeout_, deadline_);
    }
  } catch (const Failure& failure) {
    own->abort();  // Tells the ranks that still wait.
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = failure;
    throw;
  }
  complete_ = true;
  return true;
}

bool Comm::poll() try {
  advance_origins();
  if (revoked_) return true;
  if (!is_complete() || !rank()->poll()) return false;
  const std::lock_guard lock(mutex_);
  std::erase_if(unfinished_,
                [&](core::Point end) { return device_.session->progress.reached(end); });
  return unfinished_.empty() && last_split_.expired();
} catch (const Failure&) {
  if (revoked_) return true;  // Another thread has just done that.
  failure_is_known_ = true;
  throw;
}

std::shared_ptr<core::Communicator> Comm::joined() {
  while (!complete_) {
    advance_origins();
    // The end of an origin is no news, so look again soon.
    std::ignore =
        device_.session->channel.retry([&] { return is_complete(); }, core::Clock::now() + 2ms);
  }
  return rank();
}

std::shared_ptr<core::Communicator> Comm::usable() {
  if (revoked_) throw Failure(Code::kMismatch, "the communicator has been revoked");
  if (suspended_) {
    throw Failure(Code::kMismatch, "the communicator is suspended; call ncclCommResume");
  }
  return joined();
}

std::shared_ptr<Split> Comm::split(int color, int key) {
  if (aborted_) {
    throw Failure(Code::kNotSupported,
                  "ctxbroker does not support ncclCommSplit of a communicator that is revoked or ",
                  "aborted; use ncclCommShrink, or a new id");
  }
  auto started = std::make_shared<Split>(device_.session, joined(), color, key);
  const std::lock_guard lock(mutex_);
  last_split_ = started;
  return started;
}

Place Comm::place_without(std::span<const int> excluded) {
  const std::shared_ptr<core::Communicator> parent = joined();
  std::vector<bool> stays(parent->size(), true);
  for (const int other : excluded) {
    const auto index = static_cast<std::uint32_t>(other);
    if (index >= parent->size() || index == parent->rank()) {
      throw Failure(Code::kInvalidValue, "rank ", parent->rank(), " of ", parent->size(),
                    " cannot exclude rank ", other);
    }
    stays[index] = false;
  }
  std::vector<std::uint32_t> salt;
  for (std::uint32_t other = 0; other < parent->size(); ++other) {
    if (stays[other]) salt.push_back(other);
  }
  Place place{
      .rank = static_cast<std::uint32_t>(std::ranges::find(salt, parent->rank()) - salt.begin()),
      .size = static_cast<std::uint32_t>(salt.size())};
  {
    const std::lock_guard lock(mutex_);
    salt.push_back(++shrinks_[salt]);
  }
  place.id = parent->derive_id(salt, salt.front());
  return place;
}

core::UniqueId Comm::growth_id() {
  constexpr std::uint32_t kNoRank = ~0U;  // So that no shrink has this salt.
  return joined()->derive_id(std::array{kNoRank, growths_.load()}, 0);
}

Place Comm::place_among(int size, const std::optional<core::UniqueId>& given) {
  const std::shared_ptr<core::Communicator> parent = joined();
  if (size < static_cast<int>(parent->size())) {
    throw Failure(Code::kInvalidValue, "a communicator of ", parent->size(),
                  " ranks cannot grow to ", size);
  }
  const core::UniqueId id = growth_id();
  if (given && *given != id) {
    throw Failure(Code::kInvalidValue, "the id is not from this communicator's ",
                  "ncclCommGetUniqueId, or has been used");
  }
  ++growths_;
  return {id, parent->rank(), static_cast<std::uint32_t>(size)};
}

void Comm::wait_for_operations() {
  for (const core::Point end : joined()->ends()) device_.session->progress.wait(end);
}

void Comm::finalize() try {
  if (revoked_) throw Failure(Code::kMismatch, "a revoked communicator cannot be finalized");
  if (blocking_) return wait_for_operations();
  std::vector<core::Point> ends = joined()->ends();
  const std::lock_guard lock(mutex_);
  unfinished_ = std::move(ends);
} catch (const Failure&) {
  failure_is_known_ = true;
  throw;
}

void Comm::finish() {
  // Once the session is over, every CUDA call says so.
  const core::Channel& channel = device_.session->channel;
  if (!complete_ || aborted_ || channel.over()) return;
  // If another communicator's failure holds a stream up, it goes on holding it.
  device_.session->channel.quietly([&] { wait_for_operations(); });
  try {
    rank()->check();
  } catch (const Failure&) {
    const bool is_news = !failure_is_known_ && !aborted_ && !channel.over();
    abort();
    if (is_news) throw;
  }
}

void Comm::revoke() {
  if (revoked_.exchange(true)) {
    throw Failure(Code::kInvalidValue, "the communicator has been revoked before");
  }
  abort();
}

void Comm::set_suspended(bool suspended) {
  if (suspended && !aborted_) wait_for_operations();
  if (suspended_.exchange(suspended) == suspended) {
    throw Failure(Code::kMismatch, "the communicator is ", suspended ? "already" : "not",
                  " suspended");
  }
}

void Comm::abort() {
  aborted_ = true;
  const std::lock_guard lock(mutex_);
  if (!complete_ && !failure_) failure_ = Failure(Code::kPeerFailed, "this rank has aborted");
  origin_.reset();
  if (rank_) rank_->abort();
}

ncclRedOp_t Comm::add_scaled_sum(const ipc::Operation& scaling) {
  const std::lock_guard lock(mutex_);
  const auto step = [&] {
    next_scaled_sum_ = next_scaled_sum_ == ncclMaxRedOp ? ncclNumOps : next_scaled_sum_ + 1;
  };
  while (!scaled_sums_.emplace(next_scaled_sum_, scaling).second) step();
  const auto op = static_cast<ncclRedOp_t>(next_scaled_sum_);
  step();
  return op;
}

void Comm::remove_scaled_sum(ncclRedOp_t op) {
  const std::lock_guard lock(mutex_);
  if (scaled_sums_.erase(op) == 0) {
    throw Failure(Code::kInvalidValue, "this communicator did not create reduction ", op);
  }
}

void Comm::fold(ipc::Operation& operation, ncclRedOp_t op) {
  if (static_cast<unsigned>(op) < ncclNumOps) {
    operation.fold = static_cast<std::uint8_t>(op);
    return;
  }
  const std::lock_guard lock(mutex_);
  const auto found = scaled_sums_.find(op);
  if (found == scaled_sums_.end()) throw Failure(Code::kInvalidValue, "there is no reduction ", op);
  if (found->second.element != operation.element) {
    throw Failure(Code::kInvalidValue, "the pre-multiplied sum is for ",
                  ipc::element_name(found->second.element), ", not ",
                  ipc::element_name(operation.element));
  }
  operation.fold = ipc::kScaledSum;
  operation.scale = found->second.scale;
  operation.scale_is_address = found->second.scale_is_address;
}

}  // namespace ctxbroker::nccl
