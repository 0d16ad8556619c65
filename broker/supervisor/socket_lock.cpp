#include "broker/supervisor/socket_lock.hpp"

#include <thread>

#include "ipc/wake.hpp"

namespace ctxbroker::broker {

using namespace std::chrono_literals;
using ipc::Code;
using ipc::Failure;

SocketLock::SocketLock(ipc::Folder& folder, const ipc::BrokerId& id) : folder_(folder), id_(id) {
  for (const auto deadline = ipc::Clock::now() + 60s;; std::this_thread::sleep_for(10ms)) {
    if (folder_.is_gone()) folder_.reopen();
    if (try_lock()) return;
    if (const auto rival = call_socket()) {
      throw Failure(Code::kSystem, "broker '", id.name(), "' already runs on this GPU as pid ",
                    rival->peer().pid, "; stop it, or choose another --name");
    }
    if (ipc::Clock::now() > deadline) {
      throw Failure(Code::kSystem, "a broker that does not answer holds ",
                    ipc::printable(folder.path()), '/', id.file(".lock"),
                    "; kill the process named in that file");
    }
  }
}

bool SocketLock::restore(SocketListener& socket_listener) {
  if (!socket_listener.is_open()) return false;
  const bool folder_is_gone = folder_.is_gone();
  if (folder_is_gone || !holds()) lock_.reset();
  if (folder_is_gone) folder_.reopen();
  if (lock_ && socket_listener.has_its_file()) return false;

  if (!socket_listener.has_its_file() && call_socket()) {
    lock_.reset();  // The successor needs it.
    return false;
  }
  if (!lock_ && !try_lock()) return false;
  if (!socket_listener.has_its_file()) socket_listener.open();
  return true;
}

bool SocketLock::try_lock() {
  std::optional<ipc::FileLock> lock = ipc::FileLock::try_take(folder_, id_.file(".lock"));
  if (lock) lock_.emplace(std::move(*lock)).sign();
  return lock.has_value();
}

std::optional<ipc::Socket> SocketLock::call_socket() const {
  return ipc::Socket::connect(folder_.short_path(id_.file(".sock")));
}

}  // namespace ctxbroker::broker
