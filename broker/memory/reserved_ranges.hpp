#pragma once

#include <map>
#include <mutex>

#include "broker/driver/driver.hpp"

namespace ctxbroker::broker {

/// Knows which parts of ipc::kPackedBand the sessions have reserved, and suggests gaps so that
/// large ranges lie side by side. Thread-safe.
///
/// The search starts at a random place and wraps around. So a range that a client agreed with one
/// broker is most likely free in another.
class ReservedRanges {
 public:
  ReservedRanges();

  /// Marks a range as taken until the lease ends.
  [[nodiscard]] Lease note(Address address, std::uint64_t size);
  /// Throws kProtocol for a size or an alignment that no range can have.
  [[nodiscard]] Address suggest(const ipc::RangeSuggest& wanted) const;

 private:
  /// The first gap that starts from `first` up to `last`, or 0.
  [[nodiscard]] Address find_gap(Address first, Address last,
                                 const ipc::RangeSuggest& wanted) const;

  const Address origin_;
  mutable std::mutex mutex_;
  std::multimap<Address, std::uint64_t> taken_;  // Sizes by address.
};

}  // namespace ctxbroker::broker
