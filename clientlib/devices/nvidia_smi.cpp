#include "clientlib/devices/nvidia_smi.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <span>
#include <utility>

#include "clientlib/devices/real_nvml.hpp"

namespace ctxbroker::devices {
namespace {

// The id, the slot and the entry are those of driver 580. NVIDIA's mock of NVML, in
// k8s-test-infra, has them too. The table starts with its size in bytes, and only grows.
constexpr std::array<unsigned char, 16> kTableId{0xc4, 0xfe, 0x3e, 0x6c, 0xc9, 0x8f, 0x6c, 0x4e,
                                                 0xa3, 0x27, 0xee, 0x69, 0x6e, 0x12, 0xf7, 0xc4};
constexpr std::size_t kComputeProcessesSlot = 213;

struct Entry {
  GpuProcess process;
  std::uint64_t protected_bytes = 0;
  std::array<char, 4096> name{};
};

using ListProcesses = int (*)(void* gpu, unsigned* count, Entry* entries);
ListProcesses real_list = nullptr;

unsigned pid_of(const Entry& entry) { return entry.process.pid; }

int list_processes(void* gpu, unsigned* count, Entry* entries) {
  const unsigned room = *count;
  if (const int code = real_list(gpu, count, entries); code != nvml::kSuccess) return code;
  return nvml::guarded(count, [&] {
    const std::span listed(entries, *count);
    std::vector<GpuProcess> processes = nvml::compute_processes(gpu);
    if (!std::ranges::equal(listed, processes, {}, pid_of, &GpuProcess::pid)) {
      std::fputs(
          "ctxbroker: NVML's two lists of processes differ, so this one lacks the brokers' "
          "clients; see `ctxbroker ps`\n",
          stderr);
      return;
    }
    add_clients(nvml::uuid_of(gpu), processes);
    *count = processes.size();
    if (processes.size() > room) throw nvml::Refused{nvml::kInsufficientSize};
    for (std::size_t i = 0; i < listed.size(); ++i) listed[i].process.bytes = processes[i].bytes;
    const auto get_name = reinterpret_cast<int (*)(unsigned, char*, unsigned)>(
        nvml::real("nvmlSystemGetProcessName"));
    for (std::size_t i = listed.size(); i < processes.size(); ++i) {
      Entry& entry = entries[i] = {processes[i]};
      // A client that has just ended keeps an empty name.
      get_name(entry.process.pid, entry.name.data(), entry.name.size());
    }
  });
}

std::vector<void*> with_own_list(const void* table) {
  const auto* const slots = static_cast<void* const*>(table);
  const std::size_t count = *static_cast<const std::size_t*>(table) / sizeof(void*);
  std::vector<void*> copy(slots, slots + count);
  if (copy.size() > kComputeProcessesSlot && copy[kComputeProcessesSlot] != nullptr) {
    real_list = reinterpret_cast<ListProcesses>(
        std::exchange(copy[kComputeProcessesSlot], reinterpret_cast<void*>(list_processes)));
  }
  return copy;
}

}  // namespace

int get_private_table(const void** table, const void* id) {
  return nvml::guarded(table, [&] {
    nvml::call(kGetPrivateTable, table, id);
    if (std::memcmp(id, kTableId.data(), kTableId.size()) != 0) return;
    static const auto* const copy = new std::vector(with_own_list(*table));
    *table = copy->data();
  });
}

}  // namespace ctxbroker::devices
