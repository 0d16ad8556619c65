#pragma once

#include <cstdint>
#include <vector>

#include "broker/lane.hpp"
#include "broker/mark.hpp"

namespace ctxbroker::broker {

/// One collective of all ranks, or one send with its receive.
struct Meeting {
  struct Part {
    std::uint32_t rank;
    ipc::Operation operation;
    MarkRef done;      ///< Null until the rank has posted.
    EventRef arrival;  ///< The rank's earlier work, if there is any.
  };

  /// In rank order, or the sender and then the receiver.
  std::vector<Part> parts;
  const Part* first_posted = nullptr;
  std::size_t arrived = 0;
  FailureRef failure;

  /// Once all have arrived: issues the operation on `lane`, after every rank's earlier work.
  /// Returns the event at its end.
  [[nodiscard]] EventRef issue(Lane& lane) const;
};

}  // namespace ctxbroker::broker
