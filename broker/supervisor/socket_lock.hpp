#pragma once

#include <optional>

#include "broker/supervisor/socket_listener.hpp"
#include "ipc/folder.hpp"

namespace ctxbroker::broker {

/// A broker's lock in the socket folder, which gives it the right to its socket's name.
class SocketLock {
 public:
  /// Waits while another broker is starting or leaving. Throws if one serves.
  SocketLock(ipc::Folder& folder, const ipc::BrokerId& id);

  /// False if the lock has been removed, so that files with this name may be a successor's.
  [[nodiscard]] bool holds() const { return lock_ && lock_->holds(); }

  /// Makes the folder, the lock and the socket again where they have been removed, and returns
  /// whether it made any. Does nothing while another broker holds the lock or serves at the
  /// socket's name. Throws if they cannot be made now.
  bool restore(SocketListener& socket_listener);

 private:
  [[nodiscard]] bool try_lock();
  [[nodiscard]] std::optional<ipc::Socket> call_socket() const;

  ipc::Folder& folder_;
  const ipc::BrokerId id_;
  std::optional<ipc::FileLock> lock_;
};

}  // namespace ctxbroker::broker
