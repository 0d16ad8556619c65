#pragma once

#include <string>

#include "clientlib/core/unique_id.hpp"

namespace ctxbroker::nccl {

/// A rank's place in a communicator that is about to be made.
struct Place {
  core::UniqueId id;
  std::uint32_t rank, size;
};

/// An exchange with other ranks, from which a rank learns its place.
class Origin {
 public:
  Origin() = default;
  Origin(const Origin&) = delete;
  virtual ~Origin() = default;

  /// Moves the exchange on, without waiting. Throws if it has failed.
  [[nodiscard]] virtual bool done() = 0;
  /// Call it once done() is true.
  [[nodiscard]] virtual Place place() const = 0;
  /// Why it is not done, such as "not every rank called ncclCommSplit".
  [[nodiscard]] virtual std::string delay() const = 0;
};

}  // namespace ctxbroker::nccl
