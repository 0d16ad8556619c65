// nvidia-smi lists processes through a private table of NVML, and not through its public calls.
#pragma once

namespace ctxbroker::devices {

constexpr const char* kGetPrivateTable = "nvmlInternalGetExportTable";

/// Gives NVML's table. In that of nvidia-smi, the list of compute processes also has the clients.
int get_private_table(const void** table, const void* id);

}  // namespace ctxbroker::devices
