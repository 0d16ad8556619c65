#pragma once

#include <memory>

#include "clientlib/core/communicator.hpp"

namespace ctxbroker::nccl {

/// A rank's place in a communicator that is about to be made.
struct Place {
  core::UniqueId id;
  std::uint32_t rank, size;
};

/// The all-gather through which the ranks of a communicator learn how it splits. It still runs if
/// this is destroyed.
class Split {
 public:
  /// Posts this rank's part.
  Split(const core::SessionRef& session, const std::shared_ptr<core::Communicator>& parent,
        int color, int key);

  /// Throws if the all-gather has failed.
  [[nodiscard]] bool done() const { return stream_->done(); }
  /// Waits for the all-gather.
  [[nodiscard]] Place place() const;

 private:
  struct Wish {
    int color, key;
    core::UniqueId id;  // Used if this rank becomes rank 0.
  };

  std::uint32_t rank_, size_;
  std::shared_ptr<core::Stream> stream_;
  core::Allocation wishes_;
};

}  // namespace ctxbroker::nccl
