// Where the stubs of libnccl.so.2 find their functions.
#include <string_view>

#include "clientlib/nccl/api.hpp"
#include "clientlib/nccl/errors.hpp"

extern "C" [[gnu::visibility("default")]] void* ctxbroker_nccl_entry(const char* name) {
  namespace nccl = ctxbroker::nccl;
  struct Row {
    std::string_view symbol;
    void* function;
  };
#define SERVED(symbol, function) Row{#symbol, reinterpret_cast<void*>(&nccl::function)},
#define JOINS SERVED
#define REFUSED(symbol) \
  Row{#symbol, reinterpret_cast<void*>(+[] { return nccl::refuse(#symbol); })},
  for (const Row& row : {
#include "clientlib/nccl/api_table.inc"
       }) {
    if (row.symbol == name) return row.function;
  }
  return nullptr;
}
