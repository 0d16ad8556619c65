#pragma once

#include <functional>
#include <map>

#include "broker/base/loop.hpp"
#include "ipc/admin.hpp"
#include "ipc/folder.hpp"
#include "ipc/socket.hpp"

namespace ctxbroker::broker {

/// Checks the start of a connection's first message. Throws the reason to refuse it.
[[nodiscard]] ipc::Purpose read_purpose(ipc::Bytes message);

/// Answers a connection whose first message is still unread.
void refuse(const ipc::Socket& socket, const ipc::Failure& reason);

/// The broker's socket. It turns away other users and other versions, and passes on the rest.
class SocketListener {
 public:
  /// Gets a connection whose first message has come, and is unread.
  using OnConnection = std::function<void(ipc::Socket, ipc::Purpose)>;

  /// Listens. The caller holds the broker's lock.
  SocketListener(Loop& loop, const ipc::Folder& folder, const ipc::BrokerId& id,
                 OnConnection on_connection);
  SocketListener(const SocketListener&) = delete;
  ~SocketListener() { close(); }

  /// Listens on a new socket, which replaces any file of its name. The caller holds the lock.
  void open();
  /// Removes the socket, so that the next client starts a new broker. A successor's socket stays.
  void close();

  [[nodiscard]] bool is_open() const { return listener_.has_value(); }
  /// Whether the socket's name still leads here.
  [[nodiscard]] bool has_its_file() const;

 private:
  struct Stranger {
    ipc::Socket socket;
    Loop::Handle reading, timer;
  };

  void listen();
  void accept();
  void hear(int fd);

  Loop& loop_;
  const ipc::Folder& folder_;
  std::string file_;
  OnConnection on_connection_;
  std::optional<ipc::Socket> listener_;
  std::optional<ipc::FileId> listeners_file_;
  Loop::Handle accepting_;
  std::map<int, Stranger> strangers_;
};

}  // namespace ctxbroker::broker
