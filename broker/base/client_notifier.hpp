#pragma once

namespace ctxbroker::broker {

/// Wakes a client that waits for a tensor queue or a communicator to change.
class ClientNotifier {
 public:
  virtual ~ClientNotifier() = default;
  /// Never blocks. Any thread may call this, under any lock, also after the session has ended.
  virtual void notify_client() = 0;
};

}  // namespace ctxbroker::broker
