#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>

#include "broker/intercom.hpp"
#include "broker/loop.hpp"
#include "broker/options.hpp"
#include "broker/session.hpp"
#include "broker/shared.hpp"

namespace ctxbroker::broker {

/// The worker's main thread. It gives each client that the supervisor passes on a session, notices
/// their deaths, and reports faults. It never waits for the GPU.
class Server {
 public:
  Server(ipc::Socket supervisor, Driver& driver, const Options& options,
         links::NetworkOptions network);

  /// Returns once the supervisor has said to stop and all work has finished. Exits the process if
  /// that takes some seconds, or if the supervisor dies.
  void run();

 private:
  struct Client {
    ipc::Socket socket;
    ipc::Fd process;
    bool attached = true;
    std::shared_ptr<Tenant> tenant;
    Lease followed;  // By PendingFrees.
    std::unique_ptr<Session> session;
    std::vector<Loop::Handle> handles;
  };

  void obey(Memo memo);
  void greet(std::uint64_t number, ipc::Socket socket);
  /// Throws the reason for a refusal. Returns the session's shared memory.
  [[nodiscard]] ipc::Fd admit(std::uint64_t number, Client& client, ipc::Message hello);
  void evict(std::uint64_t number, int signal);
  void detach(Client& client);
  /// `progress` has stood still since `since`.
  void watch_orphan(Client& client, std::uint64_t progress, ipc::Clock::time_point since);
  void remove(std::uint64_t number);
  void send_census(std::uint64_t number);
  void stop(const std::string& reason);
  void report_fault(const Failure& fault);
  /// Has the supervisor tell every client, and replace this process.
  void give_up(Code code, const std::string& cause);

  pid_t supervisor_pid_ = getppid();
  std::chrono::milliseconds orphan_timeout_;
  Shared shared_;
  Loop loop_;
  Intercom supervisor_;
  std::map<std::uint64_t, Client> clients_;
  std::uint64_t past_launches_ = 0;
  Loop::Handle exit_timer_;  // Set once it is stopping.
};

}  // namespace ctxbroker::broker
