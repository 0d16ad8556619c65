// What the worker tells the supervisor about its clients.
#pragma once

#include <span>
#include <string>

#include "broker/base/supervisor_link.hpp"
#include "broker/session/client_info.hpp"

namespace ctxbroker::broker {

struct ReportedClient {
  const ClientInfo& info;
  bool attached;  ///< False once the process has gone.
};

/// The kReport that answers request `number`. `past_launches` are those of ended sessions. Throws
/// if it cannot make the shared memory.
[[nodiscard]] SupervisorMessage make_report(std::uint64_t number, const WorkerState& worker,
                                            std::span<const ReportedClient> clients,
                                            std::uint64_t past_launches,
                                            std::uint64_t contained_asserts);

/// Such as "the GPU faulted (<fault>) in kernel saxpy of pid 4242 (python)". The GPU does not say
/// whose work faulted, so the text names every client that had running work.
[[nodiscard]] std::string describe_fault(const Failure& fault,
                                         std::span<const ReportedClient> clients);

}  // namespace ctxbroker::broker
