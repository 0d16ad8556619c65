#pragma once

#include <mutex>
#include <optional>

#include "broker/base/share_group.hpp"
#include "broker/streams/mark.hpp"

namespace ctxbroker::broker {

/// A client's event, which stands for the mark of its latest record. Thread-safe.
class ClientEvent {
 public:
  /// It starts as finished.
  explicit ClientEvent(std::optional<ipc::Token> shared_as = std::nullopt) : token(shared_as) {
    mark_->issue(nullptr);
  }
  explicit ClientEvent(MarkRef mark) : mark_(std::move(mark)) {}

  [[nodiscard]] MarkRef mark() {
    const std::lock_guard lock(mutex_);
    return mark_;
  }
  void set_mark(MarkRef mark) {
    const std::lock_guard lock(mutex_);
    mark_.swap(mark);
  }

  const std::optional<ipc::Token> token;  ///< If sessions share it.
  ShareGroup users;

 private:
  std::mutex mutex_;
  MarkRef mark_ = std::make_shared<Mark>();
};

}  // namespace ctxbroker::broker
