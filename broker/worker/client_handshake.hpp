// Turns a connection that the supervisor has passed on into a client of this worker.
#pragma once

#include <memory>

#include "broker/session/client_info.hpp"
#include "ipc/socket.hpp"

namespace ctxbroker::broker {

struct AdmittedClient {
  ipc::Fd control_memory;   ///< Holds the session's ipc::Control.
  ipc::Fd process;          ///< A pidfd, if the client sent one.
  std::vector<Lease> kept;  ///< Those two, by the supervisor, or the obstacle if it has no room.
  std::unique_ptr<ClientInfo> info;
  Lease followed;  ///< By ReclaimableMemory, which uses the socket and `process` until the lease
                   ///< ends.
};

/// Reads the client's Hello, and makes all that session `number` needs except its thread. Throws
/// the reason to refuse the client.
[[nodiscard]] AdmittedClient admit(WorkerState& worker, std::uint64_t number,
                                   const ipc::Socket& socket);

/// Likewise for a session of the last worker. Throws if the supervisor has not kept its memory.
[[nodiscard]] AdmittedClient admit_again(WorkerState& worker,
                                         std::shared_ptr<SessionJournal> journal,
                                         const ipc::Socket& socket);

/// The two answers to a Hello. `supervisor` is the pid by which clients know the broker.
void send_welcome(const ipc::Socket& socket, pid_t supervisor, const ipc::Device& device,
                  const ipc::Fd& control_memory);
void send_refusal(const ipc::Socket& socket, pid_t supervisor, const Failure& reason);

}  // namespace ctxbroker::broker
