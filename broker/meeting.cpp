#include "broker/meeting.hpp"

#include <set>

#include "ipc/operation.hpp"

namespace ctxbroker::broker {
namespace {

static_assert(static_cast<int>(kernels::Element::kFloat8E5M2) == 11);
static_assert(ipc::kMaxRanks == kernels::kMaxRanks);
static_assert(ipc::kScaledSum == static_cast<std::uint8_t>(kernels::Fold::kScaledSum));

kernels::Collective plan(const std::vector<Meeting::Part>& parts) {
  using enum ipc::OperationKind;
  const ipc::Operation& shared = parts.front().operation;
  kernels::Collective collective;
  if (shared.kind == kAllReduce || shared.kind == kReduce || shared.kind == kReduceScatter) {
    collective.pattern = shared.kind == kReduceScatter ? kernels::Pattern::kReduceScatter
                                                       : kernels::Pattern::kReduce;
    collective.element = static_cast<kernels::Element>(shared.element);
    collective.fold = static_cast<kernels::Fold>(shared.fold);
    collective.count = shared.count;
  } else {
    const bool scatters = shared.kind == kAllToAll || shared.kind == kScatter;
    collective.pattern = scatters ? kernels::Pattern::kAllToAll : kernels::Pattern::kGather;
    collective.count = shared.count * ipc::element_size(shared.element);
  }
  for (const Meeting::Part& part : parts) {
    const ipc::Operation& own = part.operation;
    const ipc::Footprint sides = ipc::check_operation(own, part.rank, ipc::kMaxWorldSize);
    const bool unchanged =
        own.kind == kBroadcast && own.peer == part.rank && own.input == own.output;
    if (sides.input_bytes > 0)
      collective.inputs.push_back({own.input, own.scale, sides.scale_bytes > 0});
    if (sides.output_bytes > 0 && !unchanged) collective.outputs.push_back(own.output);
  }
  return collective;
}

}  // namespace

FailureRef MeetingKey::failure(Code code, const std::string& cause) const {
  const std::string name = is_collective() ? ipc::text("collective ", sequence)
                                           : ipc::text("transfer ", sequence, " from rank ", source,
                                                       " to rank ", destination);
  return std::make_shared<Failure>(code, name, " failed: ", cause);
}

std::string disagreement(std::uint32_t first_rank, const ipc::Operation& first,
                         std::uint32_t second_rank, const ipc::Operation& second) {
  return ipc::text("rank ", first_rank, " queued ", ipc::describe(first), ", but rank ",
                   second_rank, " queued ", ipc::describe(second));
}

std::string Meeting::describe_wait(const MeetingKey& key, std::uint32_t rank) const {
  const auto own = std::ranges::find_if(
      parts, [&](const Part& part) { return part.rank == rank && part.arrived; });
  if (own == parts.end() || failure) return "";
  const std::string name = ipc::text(ipc::kind_name(own->operation), ' ', key.sequence, ": ");
  if (offered) return name + "the ranks on other brokers";
  std::vector<bool> missing(std::ranges::max_element(parts, {}, &Part::rank)->rank + 1);
  for (const Part& part : parts) missing[part.rank] = missing[part.rank] || !part.arrived;
  return ipc::text(name, ipc::name_ranks(missing), parts.size() - arrived == 1 ? " has" : " have",
                   " not arrived");
}

EventRef Meeting::issue(Lane& lane) const {
  // After one collective, all ranks often arrive at the next with the same event.
  std::set<const DriverEvent*> awaited{nullptr};
  for (const Part& part : parts) {
    if (awaited.insert(part.arrival.get()).second) lane.stream().wait(*part.arrival);
  }
  if (const kernels::Collective collective = plan(parts); !collective.outputs.empty()) {
    lane.stream().run(collective);
  }
  return lane.checkpoint();
}

}  // namespace ctxbroker::broker
