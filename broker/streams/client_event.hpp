#pragma once

#include <mutex>

#include "broker/streams/mark.hpp"

namespace ctxbroker::broker {

/// A client's event, which stands for the mark of its latest record. Thread-safe.
class ClientEvent {
 public:
  ClientEvent(MarkRef mark, bool between_sessions)
      : shared(between_sessions), mark_(std::move(mark)) {}

  [[nodiscard]] MarkRef mark() {
    const std::lock_guard lock(mutex_);
    return mark_;
  }
  void set_mark(MarkRef mark) {
    const std::lock_guard lock(mutex_);
    mark_.swap(mark);
  }

  const bool shared;

 private:
  std::mutex mutex_;
  MarkRef mark_;
};

}  // namespace ctxbroker::broker
