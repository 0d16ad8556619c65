#pragma once

#include <memory>
#include <utility>

namespace ctxbroker::broker {

/// Keeps a resource alive. The lease ends when its last copy is destroyed.
using Lease = std::shared_ptr<const void>;

/// A lease that calls `on_end` when it ends, on the thread that destroys the last copy.
template <class OnEnd>
[[nodiscard]] Lease make_lease(OnEnd on_end) {
  struct Holder {
    explicit Holder(OnEnd&& function) : call(std::move(function)) {}
    Holder(const Holder&) = delete;
    ~Holder() { call(); }
    OnEnd call;
  };
  return std::make_shared<Holder>(std::move(on_end));
}

}  // namespace ctxbroker::broker
