#pragma once

#include "broker/session/services/memory.hpp"
#include "broker/session/services/service.hpp"

namespace ctxbroker::broker {

/// CUDA's virtual memory calls: the client reserves addresses, creates pages, and maps them.
class VirtualMemoryService {
 public:
  VirtualMemoryService(const SessionContext& context, MemoryService& memory)
      : context_(context), memory_(memory) {}

  ipc::Done serve(const ipc::RangeReserve& command);
  void serve(const ipc::RangeRelease& command) { ranges_.erase(command.address); }
  ipc::Done serve(const ipc::PagesCreate& command);
  ipc::Done serve(const ipc::PagesMap& command);
  void serve(const ipc::PagesRelease& command) { pages_.remove(command.pages); }
  ipc::Token serve(const ipc::PagesExport& command);
  std::uint64_t serve(const ipc::PagesImport& command);

 private:
  struct Mapped {
    std::uint64_t size;
  };
  /// Stays alive while any mapping in the range exists.
  struct Reservation {
    Lease noted;  // In ReservedRanges.
    Lease lease;
    ipc::RangeMap<Mapped> mapped;
  };
  struct Range {
    std::uint64_t size;
    std::shared_ptr<Reservation> reservation;
  };

  SessionContext context_;
  MemoryService& memory_;
  ipc::RangeMap<Range> ranges_;
  ObjectTable<std::shared_ptr<const Pages>> pages_{"physical allocations"};
};

}  // namespace ctxbroker::broker
