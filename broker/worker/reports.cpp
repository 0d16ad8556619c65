#include "broker/worker/reports.hpp"

#include <set>

namespace ctxbroker::broker {
namespace {

std::string blame(const std::vector<const ClientInfo*>& suspects) {
  constexpr std::size_t kListed = 8;
  if (suspects.empty()) return "";
  if (suspects.size() == 1) return " in " + suspects[0]->describe_work();
  std::string names;
  for (std::size_t i = 0; i < std::min(suspects.size(), kListed); ++i) {
    names += (i > 0 ? ", " : "") + suspects[i]->process();
  }
  if (suspects.size() > kListed) names += ipc::text(" and ", suspects.size() - kListed, " more");
  return " in the work of one of " + names;
}

}  // namespace

SupervisorMessage make_report(std::uint64_t number, const WorkerState& worker,
                              std::span<const ReportedClient> clients, std::uint64_t past_launches,
                              std::uint64_t contained_asserts) {
  ipc::WorkerReport totals{.device_bytes = worker.account->bytes(),
                           .stack_bytes = worker.limits.stack_bytes(),
                           .heap_bytes = worker.limits.heap_bytes(),
                           .contained_asserts = contained_asserts,
                           .launches = past_launches,
                           .replayed_launches = worker.replayed_launches,
                           .refusals = worker.refusals.table()};
  const std::size_t size = sizeof totals + clients.size() * sizeof(ipc::ClientReport);
  ipc::Fd memory = ipc::create_shared_memory("ctxbroker-report", size);
  const ipc::Segment segment(memory, size);
  auto* next = static_cast<std::byte*>(segment.data()) + sizeof totals;
  std::set<pid_t> processes;
  for (const ReportedClient& client : clients) {
    ipc::ClientReport report = client.info.report();
    report.attached = client.attached;
    if (client.attached) processes.insert(report.pid);
    totals.launches += report.launches;
    next = std::ranges::copy(ipc::bytes_of(report), next).out;
  }
  totals.contexts_spared = std::max<std::size_t>(processes.size(), 1) - 1;
  std::memcpy(segment.data(), &totals, sizeof totals);
  return {.kind = SupervisorMessage::Kind::kReport,
          .number = number,
          .value = size,
          .fd = std::move(memory)};
}

std::string describe_fault(const Failure& fault, std::span<const ReportedClient> clients) {
  std::vector<const ClientInfo*> suspects;
  for (const ReportedClient& client : clients) {
    if (client.info.journal->in_flight(client.info.control_writer->control()))
      suspects.push_back(&client.info);
  }
  return ipc::text("the GPU faulted (", fault.what(), ')', blame(suspects));
}

}  // namespace ctxbroker::broker
