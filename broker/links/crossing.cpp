#include "broker/links/crossing.hpp"

#include <algorithm>
#include <thread>

#include "ipc/operation.hpp"
#include "ipc/wake.hpp"
#include "kernels/catalog.hpp"

namespace ctxbroker::broker::links {
namespace {

using namespace std::chrono_literals;
using kernels::Element;
using kernels::Fold;
using kernels::Pattern;
using Op = ipc::OperationKind;
using Part = Meeting::Part;

/// Half of the scratch memory holds a window of the data, and the other half zeros.
constexpr std::uint64_t kWindowBytes = Workbench::kScratchBytes / 2;

bool averages(const ipc::Operation& operation) {
  const Op kind = operation.kind;
  return (kind == Op::kAllReduce || kind == Op::kReduce || kind == Op::kReduceScatter) &&
         static_cast<Fold>(operation.fold) == Fold::kAvg;
}

/// Floats are scaled before the sum. Integers are divided after it.
bool divides(const ipc::Operation& operation) {
  return averages(operation) && static_cast<Element>(operation.element) < Element::kFloat16;
}

/// The bits of 1 / size.
std::uint64_t reciprocal(Element element, std::size_t size) {
  using namespace kernels;
  const double value = 1.0 / static_cast<double>(size);
  switch (element) {
#define CTXBROKER_CASE(enumerator, name, Format) \
  case Element::enumerator:                      \
    return Format::narrow(static_cast<Format::Value>(value));
    CTXBROKER_ELEMENTS(CTXBROKER_CASE)
#undef CTXBROKER_CASE
  }
  return 0;
}

/// Waits for the stream's work, and calls `check` meanwhile.
template <class Check>
void await(DriverStream& stream, const Check& check) {
  const EventRef end = stream.record(false);
  for (const ipc::Clock::time_point start = ipc::Clock::now(); !end->finished();) {
    check();
    std::this_thread::sleep_for(
        std::clamp<ipc::Clock::duration>((ipc::Clock::now() - start) / 16, 10us, 1ms));
  }
  check();
}

class Crossing {
 public:
  Crossing(const std::vector<Part>& parts, const Placement& placement, Workbench& bench,
           Fabric& fabric, const std::shared_ptr<Wire>& wire)
      : parts_(parts),
        placement_(placement),
        stream_(bench.stream()),
        scratch_(bench.scratch()),
        fabric_(fabric),
        wire_(wire) {}

  void run() {
    for (const Part& part : parts_) {
      if (part.arrival) stream_.wait(*part.arrival);
    }
    issue();
    finish();
  }

 private:
  /// Consecutive ranks on one broker.
  struct Run {
    std::uint32_t first, count, broker;
  };

  void issue() {
    if (ipc::is_point_to_point(shared_)) return transfer();
    if (shared_.kind == Op::kBarrier || block_ == 0) return barrier();
    switch (shared_.kind) {
      case Op::kAllReduce:
        return all_reduce();
      case Op::kReduce:
        return reduce_to(shared_.peer, 1);
      case Op::kReduceScatter:
        return reduce_to(0, size_);
      case Op::kBroadcast:
        return broadcast();
      case Op::kAllGather:
        return all_gather();
      default:
        return exchange();
    }
  }

  void barrier() { call({in_bytes(Op::kAllReduce, scratch_, scratch_, 1, 0)}); }

  void transfer() {
    // A byte of scratch stands in for nothing, so that each end still waits for the other.
    const std::uint32_t peer = placement_.broker_of[shared_.peer];
    call({block_ > 0 ? in_bytes(shared_.kind, shared_.input, shared_.output, block_, peer)
                     : in_bytes(shared_.kind, scratch_, scratch_, 1, peer)});
  }

  void all_reduce() {
    const Address result = shared_.output;
    const bool as_it_is = parts_.size() == 1 && local_fold() == crossing_fold();
    if (!as_it_is) fold(0, block_, result);
    call({in_elements(Op::kAllReduce, as_it_is ? shared_.input : result, result, block_, 0)});
    deliver(result, outputs(), block_);
  }

  /// Folds inputs of `blocks` blocks, and gives block i to rank `first + i`.
  void reduce_to(std::uint32_t first, std::uint32_t blocks) {
    for (std::uint64_t begin = 0; begin < blocks * block_; begin += kWindowBytes) {
      const std::uint64_t end = std::min(begin + kWindowBytes, blocks * block_);
      // Where these ranks' blocks lie within the window.
      const auto clip = [&](std::uint32_t rank, std::uint32_t count) {
        const auto edge = [&](std::uint32_t at) {
          return std::clamp((std::max(at, first) - first) * block_, begin, end) - begin;
        };
        return std::pair(edge(rank), edge(rank + count) - edge(rank));
      };
      fold(begin, end - begin, scratch_);
      std::vector<ipc::Operation> group;
      for (const Run& run : runs(first, blocks)) {
        const auto [at, bytes] = clip(run.first, run.count);
        if (bytes == 0) continue;
        group.push_back(in_elements(Op::kReduce, scratch_ + at, scratch_ + at, bytes, run.broker));
      }
      call(group);
      for (const Part& part : parts_) {
        const auto [at, bytes] = clip(part.rank, 1);
        if (bytes > 0)
          deliver(scratch_ + at, {part.operation.output + (begin + at) % block_}, bytes);
      }
    }
  }

  void broadcast() {
    const std::uint32_t broker = placement_.broker_of[shared_.peer];
    const ipc::Operation& carrier = broker == placement_.self ? of(shared_.peer) : shared_;
    const Address input = broker == placement_.self ? carrier.input : carrier.output;
    call({in_bytes(Op::kBroadcast, input, carrier.output, block_, broker)});
    deliver(carrier.output, outputs(), block_);
  }

  void all_gather() {
    const Address result = shared_.output;
    std::vector<ipc::Operation> group;
    for (const Run& run : runs(0, size_)) {
      const Address blocks = result + run.first * block_;
      if (run.broker == placement_.self) {
        stream_.run({.pattern = Pattern::kGather,
                     .count = block_,
                     .inputs = inputs_of(run, 0),
                     .outputs = {blocks}});
      }
      group.push_back(in_bytes(Op::kBroadcast, blocks, blocks, run.count * block_, run.broker));
    }
    call(group);
    deliver(result, outputs(), size_ * block_);
  }

  /// All-to-all, gather and scatter: a block from each source to each destination.
  void exchange() {
    const bool gathers = shared_.kind != Op::kScatter;
    const bool scatters = shared_.kind != Op::kGather;
    std::vector<ipc::Operation> group;
    const std::vector<Run> destinations = scatters ? runs(0, size_) : runs(shared_.peer, 1);
    for (const Run& from : gathers ? runs(0, size_) : runs(shared_.peer, 1)) {
      for (const Run& to : destinations) {
        const std::uint64_t read_at = scatters ? to.first * block_ : 0;
        const std::uint64_t write_at = gathers ? from.first * block_ : 0;
        if (from.broker == placement_.self && to.broker == placement_.self) {
          stream_.run({.pattern = Pattern::kAllToAll,
                       .count = block_,
                       .inputs = inputs_of(from, read_at),
                       .outputs = outputs_of(to, write_at)});
        } else if (from.broker == placement_.self || to.broker == placement_.self) {
          add_transfers(group, from, read_at, to, write_at);
        }
      }
    }
    if (!group.empty()) call(group);
  }

  /// Both brokers list them in the same order, which is what pairs them.
  void add_transfers(std::vector<ipc::Operation>& group, const Run& from, std::uint64_t read_at,
                     const Run& to, std::uint64_t write_at) const {
    for (std::uint32_t i = 0; i < from.count; ++i) {
      for (std::uint32_t j = 0; j < to.count; ++j) {
        group.push_back(from.broker == placement_.self
                            ? in_bytes(Op::kSend, of(from.first + i).input + read_at + j * block_,
                                       0, block_, to.broker)
                            : in_bytes(Op::kReceive, 0,
                                       of(to.first + j).output + write_at + i * block_, block_,
                                       from.broker));
      }
    }
  }

  [[nodiscard]] Fold crossing_fold() const {
    const auto asked = static_cast<Fold>(shared_.fold);
    return asked < Fold::kAvg ? asked : Fold::kSum;
  }

  [[nodiscard]] Fold local_fold() const {
    if (!averages(shared_)) return static_cast<Fold>(shared_.fold);
    return divides(shared_) ? Fold::kSum : Fold::kScaledSum;
  }

  /// Folds these bytes of this broker's inputs into `result`.
  void fold(std::uint64_t offset, std::uint64_t bytes, Address result) {
    kernels::Collective local{Pattern::kReduce, element_, local_fold(),
                              bytes / width_,   {},       {result}};
    for (const Part& part : parts_) {
      const ipc::Operation& own = part.operation;
      local.inputs.push_back(
          averages(own) ? kernels::Input{own.input + offset, reciprocal(element_, size_)}
                        : kernels::Input{own.input + offset, own.scale, own.scale_is_address != 0});
    }
    stream_.run(local);
  }

  /// Copies what has crossed to `outputs`, one of which may be `from`.
  void deliver(Address from, std::vector<Address> outputs, std::uint64_t bytes) {
    if (divides(shared_)) return divide(from, outputs, bytes);
    std::erase(outputs, from);
    if (outputs.empty()) return;
    stream_.run({.pattern = Pattern::kGather,
                 .count = bytes,
                 .inputs = {{from}},
                 .outputs = std::move(outputs)});
  }

  /// The kernel divides by its number of inputs, so zeros stand in for the other ranks.
  void divide(Address sum, const std::vector<Address>& outputs, std::uint64_t bytes) {
    const Address zeros = scratch_ + kWindowBytes;
    stream_.run({Pattern::kReduce,
                 element_,
                 Fold::kScaledSum,
                 std::min(bytes, kWindowBytes) / width_,
                 {{.address = sum, .scale = 0}},
                 {zeros}});
    for (std::uint64_t at = 0; at < bytes; at += kWindowBytes) {
      kernels::Collective average{Pattern::kReduce,
                                  element_,
                                  Fold::kAvg,
                                  std::min(bytes - at, kWindowBytes) / width_,
                                  std::vector(size_, kernels::Input{zeros}),
                                  outputs};
      average.inputs.front().address = sum + at;
      for (Address& output : average.outputs) output += at;
      stream_.run(average);
    }
  }

  void call(const std::vector<ipc::Operation>& group) {
    // A call into the fabric may stall behind a module load, and keep an abort out meanwhile. So
    // nothing of ours may be spinning then, or that load would never end.
    if (std::exchange(called_, true)) finish();
    fabric_.issue(group, stream_, wire_);
  }

  void finish() {
    await(stream_, [&] {
      wire_->check();
      fabric_.check();
    });
  }

  [[nodiscard]] static ipc::Operation in_bytes(Op kind, Address input, Address output,
                                               std::uint64_t bytes, std::uint32_t broker) {
    return {input, output, bytes, broker, kind, static_cast<std::uint8_t>(Element::kUint8)};
  }

  [[nodiscard]] ipc::Operation in_elements(Op kind, Address input, Address output,
                                           std::uint64_t bytes, std::uint32_t broker) const {
    return {input,
            output,
            bytes / width_,
            broker,
            kind,
            shared_.element,
            static_cast<std::uint8_t>(crossing_fold())};
  }

  [[nodiscard]] std::vector<Run> runs(std::uint32_t first, std::uint32_t count) const {
    std::vector<Run> found;
    for (std::uint32_t rank = first; rank < first + count; ++rank) {
      const std::uint32_t broker = placement_.broker_of[rank];
      if (found.empty() || found.back().broker != broker) found.push_back({rank, 0, broker});
      ++found.back().count;
    }
    return found;
  }

  /// For a rank of this broker.
  [[nodiscard]] const ipc::Operation& of(std::uint32_t rank) const {
    return std::ranges::lower_bound(parts_, rank, {}, &Part::rank)->operation;
  }

  [[nodiscard]] std::vector<kernels::Input> inputs_of(const Run& run, std::uint64_t offset) const {
    std::vector<kernels::Input> inputs(run.count);
    for (std::uint32_t i = 0; i < run.count; ++i)
      inputs[i].address = of(run.first + i).input + offset;
    return inputs;
  }

  [[nodiscard]] std::vector<Address> outputs_of(const Run& run, std::uint64_t offset) const {
    std::vector<Address> addresses(run.count);
    for (std::uint32_t i = 0; i < run.count; ++i) addresses[i] = of(run.first + i).output + offset;
    return addresses;
  }

  [[nodiscard]] std::vector<Address> outputs() const {
    std::vector<Address> addresses(parts_.size());
    std::ranges::transform(parts_, addresses.begin(),
                           [](const Part& part) { return part.operation.output; });
    return addresses;
  }

  const std::vector<Part>& parts_;
  const Placement& placement_;
  DriverStream& stream_;
  Address scratch_;
  Fabric& fabric_;
  const std::shared_ptr<Wire>& wire_;
  const ipc::Operation& shared_ = parts_.front().operation;
  Element element_ = static_cast<Element>(shared_.element);
  std::uint64_t width_ = ipc::element_size(shared_.element);
  std::uint64_t block_ = shared_.count * width_;
  std::uint32_t size_ = static_cast<std::uint32_t>(placement_.broker_of.size());
  bool called_ = false;
};

}  // namespace

const char* obstacle_to_crossing(const ipc::Operation& operation, std::size_t size) {
  return divides(operation) && size > kernels::kMaxRanks
             ? "the average of integers is not supported among more than 256 ranks; sum, then "
               "divide"
             : nullptr;
}

void cross(const std::vector<Meeting::Part>& parts, const Placement& placement, Workbench& bench,
           Fabric& fabric, const std::shared_ptr<Wire>& wire) {
  Crossing(parts, placement, bench, fabric, wire).run();
}

void drain(Workbench& bench) noexcept {
  try {
    await(bench.stream(), [] {});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nothing runs after a fault.
  }
}

}  // namespace ctxbroker::broker::links
