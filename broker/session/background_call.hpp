#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <thread>

#include "broker/session/client_info.hpp"

namespace ctxbroker::broker {

/// Runs the slow part of a client's call on a thread of its own, so that the session's thread can
/// go on issuing work. Used by the session's thread.
class BackgroundCall {
 public:
  using Work = std::function<void(const DrainTerms&)>;

  /// Wakes the session's thread when `work` has ended.
  BackgroundCall(Driver& driver, ClientInfo& client, Work work);

  [[nodiscard]] bool ended() const { return ended_; }
  /// Throws what the work threw. It must have ended.
  void check() const {
    if (failure_) std::rethrow_exception(failure_);
  }
  /// Ends the work's wait for the GPU. The destructor does so too, and waits for the thread.
  void cancel() { thread_.request_stop(); }

 private:
  std::exception_ptr failure_;
  std::atomic<bool> ended_ = false;
  std::jthread thread_;
};

}  // namespace ctxbroker::broker
