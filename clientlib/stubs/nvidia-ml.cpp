// libnvidia-ml.so.1
#include "clientlib/stubs/stub.hpp"

#define NVML(symbol) CTXBROKER_STUB(ctxbroker_nvml_entry, symbol)
#include "clientlib/devices/nvml_table.inc"
