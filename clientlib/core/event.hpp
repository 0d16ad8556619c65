#pragma once

#include "clientlib/core/stream.hpp"

namespace ctxbroker::core {

/// Thread-safe. Each call binds to the record that is the latest when it is made.
class Event {
 public:
  Event(SessionRef session, bool timing) : session_(std::move(session)), timing_(timing) {}
  Event(const Event&) = delete;
  ~Event() {
    session_->channel.quietly([&] { session_->channel.post(ipc::EventDestroy{id_}); });
  }

  [[nodiscard]] ipc::Id id() const { return id_; }

  /// Makes it one with every event that has this token, in any process. Call it first, or never.
  void share(const ipc::Token& token);

  void record(Stream& stream);
  /// Makes the stream's later work wait.
  void make_stream_wait(Stream& stream) const;

  [[nodiscard]] bool recorded() const { return shared_ || point().position != 0; }
  [[nodiscard]] bool done() const;
  void synchronize() const;
  /// What waits, from any thread and at any time, for the record that is the latest now.
  [[nodiscard]] std::function<void()> waiter() const;

  /// Throws kInvalidHandle unless both have timing and have been recorded.
  void check_timed(const Event& start) const;
  /// Both must be done.
  [[nodiscard]] float milliseconds_since(const Event& start) const;

 private:
  [[nodiscard]] Point point() const;

  SessionRef session_;
  ipc::Id id_ = session_->new_id();
  bool timing_;
  bool shared_ = false;  // Then only the broker knows the latest record.
  Point point_;          // Guarded by the channel's lock.
};

}  // namespace ctxbroker::core
