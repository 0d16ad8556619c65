// The calls that make, describe and end communicators.
#include <bit>
#include <cstdlib>

#include "clientlib/nccl/api.hpp"
#include "clientlib/nccl/group.hpp"

namespace ctxbroker::nccl {
namespace {

/// The last release before windows, which are refused.
constexpr int kVersion = NCCL_VERSION(2, 26, 0);
constexpr unsigned kConfigMagic = 0xcafebeef;

/// Of a config, only `blocking` means anything to a broker.
bool is_blocking(const ncclConfig_t* config, bool otherwise = true) {
  if (config != nullptr && config->magic != kConfigMagic) {
    throw Failure(Code::kInvalidValue, "the config was not set to NCCL_CONFIG_INITIALIZER");
  }
  const char* const forced = std::getenv("NCCL_COMM_BLOCKING");
  if (const std::string_view value = forced != nullptr ? forced : "";
      value == "0" || value == "1") {
    return value == "1";
  }
  if (config == nullptr || config->blocking == NCCL_CONFIG_UNDEF_INT) return otherwise;
  if (config->blocking == 0 || config->blocking == 1) return config->blocking == 1;
  throw Failure(Code::kInvalidValue, "the config's 'blocking' is ", config->blocking,
                "; use 0 or 1");
}

/// Gives the caller the handle of `make()`, unless that is null, or fails while this call waits.
template <class Make>
ncclResult_t create(ncclComm_t* result, const Make& make) {
  return note_result(guarded([&] {
    required(result, "comm") = nullptr;
    const std::shared_ptr<Comm> comm = make();
    if (!comm) return ncclSuccess;
    *result = Comm::add(comm);
    try {
      return await_join(comm);
    } catch (const Failure&) {
      Comm::remove(std::exchange(*result, nullptr));
      throw;
    }
  }));
}

Place place_of(const ncclUniqueId& id, int rank, int size) {
  return {std::bit_cast<core::UniqueId>(id), static_cast<std::uint32_t>(rank),
          static_cast<std::uint32_t>(size)};
}

}  // namespace

ncclResult_t get_version(int* version) {
  return guarded([&] { required(version, "version") = kVersion; });
}

ncclResult_t get_unique_id(ncclUniqueId* id) {
  return guarded(
      [&] { required(id, "uniqueId") = std::bit_cast<ncclUniqueId>(core::generate_unique_id()); });
}

ncclResult_t init_rank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return init_rank_scalable(comm, size, rank, 1, &id, nullptr);
}

ncclResult_t init_rank_config(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                              ncclConfig_t* config) {
  return init_rank_scalable(comm, size, rank, 1, &id, config);
}

ncclResult_t init_rank_scalable(ncclComm_t* comm, int size, int rank, int id_count,
                                ncclUniqueId* ids, ncclConfig_t* config) {
  return create(comm, [&] {
    if (id_count < 1) throw Failure(Code::kInvalidValue, "a communicator needs at least one id");
    // Brokers call the rendezvous, not ranks, so the first id serves them all.
    const Place place = place_of(required(ids, "commIds"), rank, size);
    return std::make_shared<Comm>(cuda::current_device(), is_blocking(config), place);
  });
}

ncclResult_t init_all(ncclComm_t* comms, int count, const int* ordinals) {
  return guarded([&] {
    std::ignore = required(comms, "comm");
    if (count < 0)
      throw Failure(Code::kInvalidValue, "a communicator cannot have ", count, " ranks");
    const auto id = std::bit_cast<ncclUniqueId>(core::generate_unique_id());
    std::vector<std::shared_ptr<Comm>> ranks;
    for (int rank = 0; rank < count; ++rank) {
      const cuda::Binding device = cuda::device_at(ordinals != nullptr ? ordinals[rank] : rank);
      ranks.push_back(std::make_shared<Comm>(device, true, place_of(id, rank, count)));
    }
    for (const std::shared_ptr<Comm>& rank : ranks) rank->joined();
    std::ranges::transform(ranks, comms, Comm::add);
  });
}

ncclResult_t split(ncclComm_t comm, int color, int key, ncclComm_t* child, ncclConfig_t* config) {
  return create(child, [&]() -> std::shared_ptr<Comm> {
    const std::shared_ptr<Comm> parent = Comm::find(comm);
    const bool blocking = is_blocking(config, parent->blocking());
    std::shared_ptr<Split> started = parent->split(color, key);
    if (color == NCCL_SPLIT_NOCOLOR) return nullptr;
    return std::make_shared<Comm>(parent->device(), blocking, std::move(started));
  });
}

ncclResult_t shrink(ncclComm_t comm, int* excluded, int count, ncclComm_t* child,
                    ncclConfig_t* config, int flags) {
  return create(child, [&] {
    const std::shared_ptr<Comm> parent = Comm::find(comm);
    const bool blocking = is_blocking(config, parent->blocking());
    if (count < 1) throw Failure(Code::kInvalidValue, "a shrink must exclude at least one rank");
    const Place place = parent->place_without(
        {&required(excluded, "excludeRanksList"), static_cast<std::size_t>(count)});
    if ((flags & NCCL_SHRINK_ABORT) != 0) parent->abort();
    return std::make_shared<Comm>(parent->device(), blocking, place);
  });
}

ncclResult_t finalize(ncclComm_t comm) {
  return guarded([&] {
    if (comm == nullptr) return ncclSuccess;
    const std::shared_ptr<Comm> rank = Comm::find(comm);
    rank->finalize();
    return rank->blocking() || rank->poll() ? ncclSuccess : ncclInProgress;
  });
}

ncclResult_t destroy(ncclComm_t comm) {
  return guarded([&] {
    if (comm != nullptr) Comm::remove(comm);
  });
}

ncclResult_t abort(ncclComm_t comm) {
  return guarded([&] {
    if (comm != nullptr) Comm::remove(comm)->abort();
  });
}

ncclResult_t get_async_error(ncclComm_t comm, ncclResult_t* state) {
  return guarded([&] {
    const std::shared_ptr<Comm> rank = Comm::find(comm);
    required(state, "asyncError") =
        guarded([&] { return rank->poll() ? ncclSuccess : ncclInProgress; });
  });
}

ncclResult_t get_size(ncclComm_t comm, int* size) {
  return guarded(
      [&] { required(size, "count") = static_cast<int>(Comm::find(comm)->joined()->size()); });
}

ncclResult_t get_rank(ncclComm_t comm, int* rank) {
  return guarded(
      [&] { required(rank, "rank") = static_cast<int>(Comm::find(comm)->joined()->rank()); });
}

ncclResult_t get_device(ncclComm_t comm, int* ordinal) {
  return guarded([&] { required(ordinal, "device") = Comm::find(comm)->device().ordinal; });
}

}  // namespace ctxbroker::nccl
