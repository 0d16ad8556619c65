// Memory.
#pragma once

#include "ipc/commands/common.hpp"

namespace ctxbroker::ipc {

/// Gives the broker addresses to place allocations in. May fail with kAddressTaken.
struct RangeAdd {
  Address address;
  std::uint64_t size;
  using Reply = Done;
};
/// Where the broker put some memory.
struct Placement {
  Address address;
  std::uint64_t size;
  /// If not 0, nothing happened: add a range of this size or more, and ask again.
  std::uint64_t range_needed;
};
struct Allocate {
  std::uint64_t size;
  std::uint32_t exportable;
  using Reply = Placement;
};
/// For pinned memory too. Takes effect when all the work queued so far has finished.
struct Free {
  Address address;
};
/// A memfd comes first, on the socket. May fail with kAddressTaken.
struct PinnedMap {
  Address address;
  std::uint64_t size;
  using Reply = Done;
};
struct Export {
  Address address;
  using Reply = Token;
};
struct Import {
  Token token;
  using Reply = Placement;
};
using CudaHandle = std::array<std::byte, 64>;
struct ExportToCuda {
  Address address;
  using Reply = CudaHandle;
};
struct ImportFromCuda {
  CudaHandle handle;
  using Reply = Placement;
};
struct MemoryQuery {
  struct Reply {
    std::uint64_t free, total, session, broker, sessions;
    std::uint64_t retiring;  ///< Not 0 if freed memory still waits for this session's work.
  };
};

#define CTXBROKER_MEMORY_COMMANDS(ROW)                                             \
  ROW(RangeAdd)                                                                    \
  ROW(Allocate) ROW(Free) ROW(PinnedMap) ROW(Export) ROW(Import) ROW(ExportToCuda) \
      ROW(ImportFromCuda) ROW(MemoryQuery)

}  // namespace ctxbroker::ipc
