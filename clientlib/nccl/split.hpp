#pragma once

#include <memory>

#include "clientlib/core/communicator.hpp"
#include "clientlib/nccl/origin.hpp"

namespace ctxbroker::nccl {

/// The all-gather through which the ranks of a communicator learn how it splits. It still runs if
/// this is destroyed.
class Split : public Origin {
 public:
  /// Posts this rank's part.
  Split(const core::SessionRef& session, const std::shared_ptr<core::Communicator>& parent,
        int color, int key);

  [[nodiscard]] bool done() override { return stream_->done(); }
  [[nodiscard]] Place place() const override;
  [[nodiscard]] std::string delay() const override { return "not every rank called ncclCommSplit"; }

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
