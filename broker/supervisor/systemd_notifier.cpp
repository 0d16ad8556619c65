#include "broker/supervisor/systemd_notifier.hpp"

#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <cstdlib>

#include "ipc/base/fd.hpp"
#include "util/setting.hpp"

namespace ctxbroker::broker {

SystemdNotifier::SystemdNotifier() {
  address_ = util::setting("NOTIFY_SOCKET");
  unsetenv("NOTIFY_SOCKET");
  if (address_.starts_with('@')) address_[0] = '\0';
}

// One datagram is the whole protocol, and libsystemd would be the daemon's only shared dependency.
void SystemdNotifier::notify(const std::string& state) const {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (address_.empty() || address_.size() > sizeof address.sun_path) return;
  address_.copy(address.sun_path, address_.size());
  const ipc::Fd sender(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  sendto(sender.get(), state.data(), state.size(), MSG_NOSIGNAL,
         reinterpret_cast<const sockaddr*>(&address),
         static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + address_.size()));
}

}  // namespace ctxbroker::broker
