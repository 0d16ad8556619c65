#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>

#include "broker/base/options.hpp"
#include "broker/base/supervisor_link.hpp"
#include "broker/session/session.hpp"
#include "broker/worker/client_handshake.hpp"
#include "broker/worker/reports.hpp"
#include "broker/worker/stuck_work_watch.hpp"

namespace ctxbroker::broker {

/// The worker's main thread. It carries out the supervisor's messages, and keeps each client's
/// session from its start to its end. This thread never waits for the GPU.
class Server {
 public:
  /// `timers` must run its callbacks on the thread of `loop`. Both must outlive the server.
  Server(Loop& loop, Timers& timers, ipc::Socket supervisor, Driver& driver, const Options& options,
         remote::NetworkOptions network);

  /// Runs the loop until the supervisor has said to stop and all work has finished. Exits the
  /// process if the work takes 5 s more, or if the supervisor dies.
  void run();

 private:
  struct Client {
    ipc::Socket socket;
    AdmittedClient admitted;
    std::unique_ptr<Session> session;
    std::vector<Loop::Handle> death_watches;
    std::unique_ptr<StuckWorkWatch> stuck_work_watch;  // Set once the client is detached.

    [[nodiscard]] ClientInfo& info() const { return *admitted.info; }
    [[nodiscard]] bool attached() const { return !stuck_work_watch; }
  };

  void obey(SupervisorMessage message);
  void greet(std::uint64_t number, ipc::Socket socket);
  void start_session(std::uint64_t number, Client& client);
  void evict(std::uint64_t number, int signal);
  void detach(Client& client);
  void remove(std::uint64_t number);
  [[nodiscard]] std::vector<ReportedClient> reported_clients() const;
  void send_report(std::uint64_t number);
  void stop(const std::string& reason);
  /// Has the supervisor tell every client, and replace this process.
  void give_up(Code code, const std::string& cause);

  Loop& loop_;
  Timers& timers_;
  pid_t supervisor_pid_ = getppid();
  std::chrono::milliseconds orphan_timeout_;
  WorkerState worker_;
  SupervisorLink supervisor_;
  std::map<std::uint64_t, Client> clients_;
  std::uint64_t past_launches_ = 0;
  Timers::Handle exit_timer_;  // Set once the server is stopping.
};

}  // namespace ctxbroker::broker
