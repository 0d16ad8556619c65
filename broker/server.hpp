#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include "broker/loop.hpp"
#include "broker/session.hpp"
#include "broker/shared.hpp"
#include "ipc/folder.hpp"
#include "ipc/socket.hpp"

namespace ctxbroker::broker {

/// Accepts clients, notices their deaths, and decides when the broker ends.
class Server {
 public:
  static constexpr int kExitAfterFault = 70;

  /// Listens. The caller holds the broker's lock. With an `idle_exit` of 0 it never leaves by
  /// itself.
  Server(const ipc::Folder& folder, const ipc::BrokerId& id, Driver& driver,
         std::chrono::milliseconds idle_exit, links::NetworkOptions network);

  /// Returns after SIGTERM, SIGINT or the idle time, once all work has finished. Exits the process
  /// after a device fault, or if work outlasts the stop by some seconds.
  void run();

 private:
  struct Client {
    ipc::Socket socket;
    ipc::Fd process;
    std::unique_ptr<Session> session;  // Null before the hello.
    std::vector<Loop::Handle> handles;
  };

  void listen();
  void accept();
  void greet(std::uint64_t number);
  /// Throws the reason for a refusal. Returns the session's shared memory.
  [[nodiscard]] ipc::Fd admit(std::uint64_t number, Client& client, ipc::Message hello);
  void remove(std::uint64_t number);
  void note_idleness();
  /// Takes no more clients, and tells those that it has why.
  void turn_away(const Failure& reason);
  void stop(const char* cause);
  [[noreturn]] void die(const Failure& fault);

  const ipc::Folder& folder_;
  std::string socket_file_;
  std::chrono::milliseconds idle_exit_;
  Shared shared_;
  Loop loop_;
  std::optional<ipc::Socket> listener_;
  Loop::Handle accepting_;
  Loop::Handle exit_timer_;
  std::vector<Loop::Handle> signals_;
  std::map<std::uint64_t, Client> clients_;
  std::uint64_t next_client_ = 1;
};

}  // namespace ctxbroker::broker
