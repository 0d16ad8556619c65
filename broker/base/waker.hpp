#pragma once

namespace ctxbroker::broker {

/// Tells a session's thread to look at what it waits for again. Any thread may call it, under any
/// lock.
class Waker {
 public:
  virtual ~Waker() = default;
  virtual void wake() noexcept = 0;
};

}  // namespace ctxbroker::broker
