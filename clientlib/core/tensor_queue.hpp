#pragma once

#include <memory>
#include <optional>

#include "clientlib/core/stream.hpp"

namespace ctxbroker::core {

/// One opening of a named queue of allocations. Thread-safe.
class Queue {
 public:
  struct Entry {
    std::shared_ptr<Allocation> allocation;  ///< May be null.
    ipc::Label label;
  };

  Queue(SessionRef session, std::string_view name, std::size_t capacity);
  Queue(const Queue&) = delete;
  ~Queue() {
    session_->channel.quietly([&] { session_->channel.post(ipc::QueueClose{id_}); });
  }

  /// The entry is ready after the work now on `stream`. Returns false if full until the deadline.
  [[nodiscard]] bool push(const Entry& entry, Stream& stream, Clock::time_point deadline);
  /// Later work on `stream` waits until the entry is ready.
  [[nodiscard]] std::optional<Entry> pop(Stream& stream, Clock::time_point deadline);

 private:
  SessionRef session_;
  ipc::Id id_ = session_->new_id();
};

}  // namespace ctxbroker::core
