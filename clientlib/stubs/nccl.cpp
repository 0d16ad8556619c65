// libnccl.so.2
#include <array>

#include "clientlib/stubs/stub.hpp"

using ctxbroker::stubs::Word;
using UniqueId = std::array<char, 128>;

/// Tells a broker that this is not the real NCCL.
extern "C" [[gnu::visibility("default")]] void ctxbroker_drop_in_nccl() {}

// Each symbol has a twin for profilers, with a 'p' in front.
#define TWIN(symbol) \
  extern "C" [[gnu::visibility("default"), gnu::alias(#symbol)]] decltype(symbol) p##symbol;

#define REFUSED(symbol) CTXBROKER_STUB(ctxbroker_nccl_entry, symbol) TWIN(symbol)
#define SERVED(symbol, function) REFUSED(symbol)
// An id that is passed by value takes more of the stack than the usual stub passes on.
#define JOINS(symbol, function)                                                              \
  extern "C" [[gnu::visibility("default")]] Word symbol(Word comm, Word size, UniqueId id,   \
                                                        Word rank, Word config) {            \
    void* const entry =                                                                      \
        reinterpret_cast<void*>(ctxbroker::stubs::resolve("ctxbroker_nccl_entry", #symbol)); \
    return reinterpret_cast<decltype(&(symbol))>(entry)(comm, size, id, rank, config);       \
  }                                                                                          \
  TWIN(symbol)
#include "clientlib/nccl/api_table.inc"
