// libctxbroker-devices.so.0, which is preloaded in front of the CUDA runtime.
#include "clientlib/stubs/stub.hpp"

#define MAPPED(symbol, ...) CTXBROKER_STUB(ctxbroker_runtime_entry, symbol)
#define OWN(symbol) CTXBROKER_STUB(ctxbroker_runtime_entry, symbol)
#include "clientlib/devices/runtime_table.inc"
