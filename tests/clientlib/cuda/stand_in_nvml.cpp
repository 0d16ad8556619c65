// Stands in for NVML, with the host driver's first two GPUs and a MIG instance.
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>

namespace {

std::array<unsigned, 2> gpus{0, 1};
unsigned instance = 7;

/// The second GPU's list has an entry that the public one lacks.
int list_for_nvidia_smi(const unsigned* gpu, unsigned* count, std::uint64_t* process) {
  *count = 1;
  process[0] = 1 + *gpu;
  process[1] = 500;
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): NVML's names.
extern "C" {

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = gpus.size();
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, unsigned** gpu) {
  *gpu = &gpus.at(index);
  return 0;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, unsigned** gpu) {
  *gpu = &instance;
  return uuid[0] == 'M' ? 0 : 6;
}

int nvmlDeviceGetUUID(const unsigned* gpu, char* uuid, unsigned room) {
  std::snprintf(uuid, room, "%s-c%u2e6374-7862-726f-6b65-722e686f7374",
                gpu == &instance ? "MIG" : "GPU", *gpu);
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(const unsigned* /*gpu*/, unsigned* count,
                                            std::uint64_t* process) {
  *count = 1;
  process[0] = 1;
  process[1] = 500;
  return 0;
}

int nvmlInternalGetExportTable(const void** table, const void* /*id*/) {
  static std::array<std::uintptr_t, 256> slots{256 * sizeof(void*), 11};
  slots[213] = reinterpret_cast<std::uintptr_t>(list_for_nvidia_smi);
  *table = slots.data();
  return 0;
}

int nvmlSystemGetProcessName(unsigned pid, char* name, unsigned room) {
  std::snprintf(name, room, "process %u", pid);
  return 0;
}

int nvmlDeviceGetMemoryInfo(const unsigned* /*gpu*/, std::uint64_t* total_free_used) {
  std::ranges::copy(std::array{4ULL << 30, 3ULL << 30, 1ULL << 30}, total_free_used);
  return 0;
}

int nvmlDeviceOnSameBoard(const unsigned* first, const unsigned* second, int* same) {
  *same = first == second ? 1 : 0;
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
