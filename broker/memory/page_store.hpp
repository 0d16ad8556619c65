#pragma once

#include "broker/base/weak_registry.hpp"
#include "broker/memory/account.hpp"
#include "broker/memory/block.hpp"

namespace ctxbroker::broker {

/// Makes pages that outlive the worker, and finds them by their tokens. Thread-safe.
class PageStore {
 public:
  PageStore(Driver& driver, DescriptorStore& descriptors)
      : driver_(driver), descriptors_(descriptors) {}

  /// Succeeds even if the supervisor cannot keep them. Throws kOutOfMemory.
  [[nodiscard]] PagesRef create(Account& account, std::uint64_t size);
  /// Pages that the last worker had. The first call for a token charges `account`.
  [[nodiscard]] PagesRef restore(Account& account, const ipc::Token& token, std::uint64_t size);

  /// Lets find() find them.
  void publish(const PagesRef& pages) {
    known_.find_or_add(pages->token, [&] { return pages; });
  }
  [[nodiscard]] PagesRef find(const ipc::Token& token) { return known_.find(token); }

 private:
  Driver& driver_;
  DescriptorStore& descriptors_;
  WeakRegistry<ipc::Token, const Pages> known_;
};

}  // namespace ctxbroker::broker
