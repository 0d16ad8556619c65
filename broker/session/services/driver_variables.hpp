#pragma once

#include "broker/session/services/service.hpp"
#include "ipc/memory/range_map.hpp"

namespace ctxbroker::broker {

/// The variables of a session that the driver places, such as those in `__constant__` memory. In a
/// new worker they lie elsewhere, and have their initial values. So this class translates the
/// addresses that the client knows, and keeps a copy of each variable that work may have written.
class DriverVariables {
 public:
  struct Variable;
  /// The variables that a piece of work may write.
  using Written = std::set<std::shared_ptr<Variable>>;

  explicit DriverVariables(const SessionContext& context) : context_(context) {}

  /// The client knows `real` by the address `known`. The result keeps the variable's copy.
  [[nodiscard]] Lease add(Address known, const ipc::Placement& real, bool writable);
  void remove(Address known);
  /// Gives a variable the value of its copy, from a kCopy entry.
  void restore(const EntryRef& entry);

  // These take any address.

  [[nodiscard]] Address to_read(Address known) const;
  [[nodiscard]] Address to_write(Address known, Written& written);
  /// A kernel's parameters, translated. Nothing if they name no variable, as is usual.
  [[nodiscard]] std::optional<std::vector<std::byte>> to_pass(Bytes parameters, Written& written);
  /// For data on its way to memory, where an address could not be translated.
  void note_stored(Bytes data);

  /// Issues the copies that must follow the work.
  static void save(DriverStream& stream, const Written& written);

 private:
  struct Known {
    std::uint64_t size;
    std::shared_ptr<Variable> variable;
    std::size_t users;
  };
  struct CopyOutcome {
    Address known;
    BlockFacts block;
  };

  /// Calls `visit(offset, address)` for each aligned word that points into a variable.
  template <class Visit>
  void for_each_pointer(Bytes bytes, const Visit& visit) const;

  SessionContext context_;
  ipc::RangeMap<Known> variables_;
  // Around those that are writable or have moved. Empty in most sessions.
  Address first_watched_ = ~Address{0}, last_watched_ = 0;
  Lease stored_;
};

}  // namespace ctxbroker::broker
