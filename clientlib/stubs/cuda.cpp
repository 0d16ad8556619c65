// libcuda.so.1
#include "clientlib/stubs/stub.hpp"

#define PLAIN(symbol) CTXBROKER_STUB(ctxbroker_cuda_entry, symbol)
#define PTSZ(symbol) PLAIN(symbol) PLAIN(symbol##_ptsz)
#define PTDS(symbol) PLAIN(symbol) PLAIN(symbol##_ptds)

#define FAMILY(title)
#define SERVED(symbol, version, TWIN) TWIN(symbol)
#define REFUSED(symbol, version, TWIN) TWIN(symbol)
#include "clientlib/cuda/base/api_table.inc"
