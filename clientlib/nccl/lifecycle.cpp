// The calls that make, describe and end communicators.
#include <bit>
#include <cstdlib>
#include <cstring>

#include "clientlib/nccl/api.hpp"
#include "clientlib/nccl/group.hpp"
#include "clientlib/nccl/root_address.hpp"
#include "util/setting.hpp"

namespace ctxbroker::nccl {
namespace {

/// The release that api_table.inc lists. PyTorch wants 2.31 before it passes a collective's config.
constexpr int kVersion = NCCL_VERSION(2, 32, 7);

/// Of a config, only `blocking` means anything to a broker. Every release has it in the same place.
bool is_blocking(const ncclConfig_t* config, bool otherwise = true) {
  if (config != nullptr) check_initialized(config->magic, "NCCL_CONFIG_INITIALIZER");
  if (const std::string_view value = util::setting("NCCL_COMM_BLOCKING");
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
  return guarded([&] {
    const std::optional<core::UniqueId> fixed = id_from_environment();
    required(id, "uniqueId") =
        std::bit_cast<ncclUniqueId>(fixed ? *fixed : core::generate_unique_id());
  });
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
    const bool blocking = is_blocking(config);
    const cuda::Binding device = cuda::current_device();
    std::shared_ptr<Origin> exchange = exchange_id(place);
    return exchange ? std::make_shared<Comm>(device, blocking, std::move(exchange))
                    : std::make_shared<Comm>(device, blocking, place);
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

ncclResult_t get_growth_id(ncclComm_t comm, ncclUniqueId* id) {
  return guarded([&] {
    required(id, "uniqueId") = std::bit_cast<ncclUniqueId>(Comm::find(comm)->growth_id());
  });
}

ncclResult_t grow(ncclComm_t comm, int size, const ncclUniqueId* id, int rank, ncclComm_t* grown,
                  ncclConfig_t* config) {
  return create(grown, [&] {
    if (comm == nullptr) {
      const Place place = place_of(required(id, "uniqueId"), rank, size);
      return std::make_shared<Comm>(cuda::current_device(), is_blocking(config), place);
    }
    const std::shared_ptr<Comm> parent = Comm::find(comm);
    const bool blocking = is_blocking(config, parent->blocking());
    if (rank != -1) {
      throw Failure(Code::kInvalidValue, "a rank that grows keeps its number; pass -1, not ", rank);
    }
    std::optional<core::UniqueId> given;
    if (id != nullptr) given = std::bit_cast<core::UniqueId>(*id);
    return std::make_shared<Comm>(parent->device(), blocking, parent->place_among(size, given));
  });
}

ncclResult_t revoke(ncclComm_t comm, int flags) {
  return guarded([&] {
    if (comm == nullptr) return;
    if (flags != 0) throw Failure(Code::kInvalidValue, "ncclCommRevoke has no flags ", flags);
    Comm::find(comm)->revoke();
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
    if (comm == nullptr) return ncclSuccess;
    // The handle stays live meanwhile, so that another thread can end the wait with an abort.
    const std::shared_ptr<Comm> rank = Comm::find(comm);
    const ncclResult_t result = guarded([&] { rank->finish(); });
    Comm::remove(comm);
    return result;
  });
}

ncclResult_t abort(ncclComm_t comm) {
  return guarded([&] {
    if (comm == nullptr) return;
    const std::shared_ptr<Comm> rank = Comm::find(comm);
    Comm::remove(comm);
    rank->abort();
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

ncclResult_t get_properties(ncclComm_t comm, CommProperties* properties) {
  return guarded([&] {
    const StructHeader header = required(properties, "props").header;
    check_initialized(header.magic, "NCCL_COMM_PROPERTIES_INITIALIZER");
    const std::shared_ptr<Comm> found = Comm::find(comm);
    const std::shared_ptr<core::Communicator> rank = found->joined();
    const auto size = static_cast<int>(rank->size());
    const CommProperties known{
        .header = header,
        .rank = static_cast<int>(rank->rank()),
        .size = size,
        .device = found->device().ordinal,
        .nvml_device = -1,
        .lsa_teams = size,  // No kernel may reach another rank's memory.
        .hash = core::unpack_id(rank->derive_id(std::array{~1U, ~1U}, 0)).secret[0]};
    // The caller's release decides how long the struct is.
    std::memset(static_cast<void*>(properties), 0, header.size);
    std::memcpy(properties, &known, std::min(header.size, sizeof known));
  });
}

ncclResult_t set_encryption(const EncryptionConfig* config) {
  return guarded([&] {
    check_initialized(required(config, "config").header.magic,
                      "NCCL_ENCRYPTION_CONFIG_INITIALIZER");
    return config->mode == 0 ? ncclSuccess : refuse("ncclSetEncryption with a key");
  });
}

}  // namespace ctxbroker::nccl
