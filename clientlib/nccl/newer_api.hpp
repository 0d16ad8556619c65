// The served calls that nccl.h 2.28 may lack, with the types that 2.32 gives them. They are in our
// namespace, so that they hide those of a newer header instead of clashing with them.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <cstdint>

namespace ctxbroker::nccl {

/// Starts each of NCCL's structs that grow from one release to the next.
struct StructHeader {
  static constexpr unsigned kMagic = 0xcafebeef;

  std::size_t size;
  unsigned magic, version;
};

/// ncclCollConfig_t. In 2.31 it ends before the event.
struct CollConfig {
  StructHeader header;
  void* extensions;
  int min_ctas, max_ctas, nvls_ctas, cluster_size;
  const char* algorithms;
  int force_algorithms, cta_policy;
  std::uint64_t profiler_tag;
  cudaEvent_t launch_event;
};

/// The start of ncclCommProperties_t. All that follows is 0 where there is no device API.
struct CommProperties {
  StructHeader header;
  int rank, size, device, nvml_device;
  bool device_api, multimem;
  int gin_type;
  int lsa_teams;
  bool host_rma;
  int railed_gin_type;
  std::uint64_t hash;
};

/// ncclEncryptionConfig_t. Mode 0 is plain text.
struct EncryptionConfig {
  StructHeader header;
  int mode;
  const char* key;
};

/// ncclCommMemStat_t.
enum class MemoryStat : int { kSuspendable, kSuspended, kPersistent, kTotal };

/// NCCL_SUSPEND_MEM.
inline constexpr int kSuspendMemory = 1;

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 32, 0)
static_assert(offsetof(CollConfig, launch_event) ==
              offsetof(ncclCollConfig_t, launchCompletionEvent));
static_assert(offsetof(EncryptionConfig, mode) == offsetof(ncclEncryptionConfig_t, mode));
static_assert(static_cast<int>(MemoryStat::kSuspended) == ncclStatGpuMemSuspended);
static_assert(kSuspendMemory == NCCL_SUSPEND_MEM);
#endif

// Only their types are used.
// NOLINTBEGIN(readability-identifier-naming, readability-named-parameter)
ncclResult_t ncclCommRevoke(ncclComm_t, int flags);
ncclResult_t ncclCommGetUniqueId(ncclComm_t, ncclUniqueId*);
ncclResult_t ncclCommGrow(ncclComm_t, int size, const ncclUniqueId*, int rank, ncclComm_t*,
                          ncclConfig_t*);
ncclResult_t ncclCommSuspend(ncclComm_t, int flags);
ncclResult_t ncclCommResume(ncclComm_t);
ncclResult_t ncclCommMemStats(ncclComm_t, MemoryStat, std::uint64_t*);
ncclResult_t ncclCommQueryProperties(ncclComm_t, CommProperties*);
ncclResult_t ncclSetEncryption(const EncryptionConfig*);

using Folding = ncclResult_t(const void*, void*, std::size_t, ncclDataType_t, ncclRedOp_t,
                             ncclComm_t, cudaStream_t, const CollConfig*);
using Moving = ncclResult_t(const void*, void*, std::size_t, ncclDataType_t, ncclComm_t,
                            cudaStream_t, const CollConfig*);
using Rooted = ncclResult_t(const void*, void*, std::size_t, ncclDataType_t, int root, ncclComm_t,
                            cudaStream_t, const CollConfig*);
Folding ncclAllReduceConfig, ncclReduceScatterConfig;
Moving ncclAllGatherConfig, ncclAlltoAllConfig;
Rooted ncclBroadcastConfig, ncclGatherConfig, ncclScatterConfig;
ncclResult_t ncclReduceConfig(const void*, void*, std::size_t, ncclDataType_t, ncclRedOp_t,
                              int root, ncclComm_t, cudaStream_t, const CollConfig*);
// NOLINTEND(readability-identifier-naming, readability-named-parameter)

}  // namespace ctxbroker::nccl
