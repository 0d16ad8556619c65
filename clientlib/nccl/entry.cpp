// Where the stubs of libnccl.so.2 find their functions.
#include <string_view>

#include "clientlib/nccl/api.hpp"
#include "clientlib/nccl/errors.hpp"

namespace {

/// A call that returns a count, a rank or a team has no error code, and gets -1.
std::intptr_t refusal_of(const char* symbol) {
  const ncclResult_t result = ctxbroker::nccl::refuse(symbol);
  const std::string_view name = symbol;
  if (name.starts_with("ncclTeam") || name == "ncclLLA2ACalcSlots") return -1;
  return result;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void* ctxbroker_nccl_entry(const char* name) {
  namespace nccl = ctxbroker::nccl;
  struct Row {
    std::string_view symbol;
    void* function;
  };
#define SERVED(symbol, function) Row{#symbol, reinterpret_cast<void*>(&nccl::function)},
#define JOINS SERVED
#define REFUSED(symbol) Row{#symbol, reinterpret_cast<void*>(+[] { return refusal_of(#symbol); })},
  for (const Row& row : {
#include "clientlib/nccl/api_table.inc"
       }) {
    if (row.symbol == name) return row.function;
  }
  return nullptr;
}
