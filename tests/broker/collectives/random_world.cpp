#include "tests/broker/collectives/random_world.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <random>

#include "idle_kernel.hpp"
#include "tests/broker/collectives/spread.hpp"

namespace ctxbroker::test {
namespace {

enum class Kind {
  kAllReduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllGather,
  kAllToAll,
  kGather,
  kScatter,
  kShift
};
constexpr int kKinds = 9;

struct Circle {
  CommunicatorId id = CommunicatorId::generate();
  std::vector<int> members;  // Ranks of the world.
};

struct Step {
  int number, circle, size;
  Kind kind;
  ReduceOp op;
  int root;  // For kShift, how far the data moves round the ring.
  std::size_t count;
  bool floats, in_place;

  /// Small, so that every result is exact.
  [[nodiscard]] int input(int rank, std::size_t i) const {
    const auto mixed =
        static_cast<unsigned>((i * 31 + i / 1000 + 1) * (rank + 3) + number) * 2654435761U;
    return static_cast<int>(mixed >> 16) % 5 - 2;
  }

  [[nodiscard]] double folded(std::size_t i) const {
    int value = input(0, i);
    for (int rank = 1; rank < size; ++rank) {
      const int next = input(rank, i);
      value = op == ReduceOp::kProd  ? value * next
              : op == ReduceOp::kMax ? std::max(value, next)
              : op == ReduceOp::kMin ? std::min(value, next)
                                     : value + next;
    }
    if (op != ReduceOp::kAvg) return value;
    return floats ? static_cast<double>(value) / size : std::div(value, size).quot;
  }

  [[nodiscard]] double output(int rank, std::size_t i) const {
    const auto block = static_cast<int>(i / count);
    switch (kind) {
      case Kind::kAllReduce:
      case Kind::kReduce:
        return folded(i);
      case Kind::kReduceScatter:
        return folded(rank * count + i);
      case Kind::kBroadcast:
        return input(root, i);
      case Kind::kAllGather:
      case Kind::kGather:
        return input(block, i % count);
      case Kind::kAllToAll:
        return input(block, rank * count + i % count);
      case Kind::kScatter:
        return input(root, rank * count + i);
      case Kind::kShift:
        return input((rank + size - root) % size, i);
    }
    return 0;
  }

  [[nodiscard]] std::size_t input_count() const {
    return kind == Kind::kReduceScatter || kind == Kind::kAllToAll || kind == Kind::kScatter
               ? size * count
               : count;
  }
  [[nodiscard]] std::size_t output_count() const {
    return kind == Kind::kAllGather || kind == Kind::kAllToAll || kind == Kind::kGather
               ? size * count
               : count;
  }
  [[nodiscard]] bool has_output(int rank) const {
    return rank == root || (kind != Kind::kReduce && kind != Kind::kGather);
  }
};

struct Seat {
  Stream stream;
  Communicator communicator;
};

/// The step's input and output on one rank.
std::pair<Tensor, Tensor> tensors_for(const Step& step, const Session& session, int rank) {
  const DType dtype = step.floats ? DType::kFloat32 : DType::kInt32;
  const std::size_t inputs = step.input_count();
  const std::size_t outputs = step.output_count();
  const bool apart = step.kind == Kind::kAllToAll || step.kind == Kind::kShift || !step.in_place;
  if (apart && step.kind != Kind::kBroadcast)
    return {Tensor(session, dtype, {inputs}), Tensor(session, dtype, {outputs})};
  const Tensor large(session, dtype, {std::max(inputs, outputs)});
  const Tensor own =
      inputs == outputs ? large : large.slice(rank * step.count, (rank + 1) * step.count);
  return inputs < outputs ? std::pair(own, large) : std::pair(large, own);
}

void queue(const Step& step, Seat& seat, const Tensor& input, const Tensor& output) {
  Communicator& ranks = seat.communicator;
  switch (step.kind) {
    case Kind::kAllReduce:
      return ranks.all_reduce(input, output, step.op, seat.stream);
    case Kind::kReduce:
      return ranks.reduce(input, output, step.op, step.root, seat.stream);
    case Kind::kReduceScatter:
      return ranks.reduce_scatter(input, output, step.op, seat.stream);
    case Kind::kBroadcast:
      return ranks.broadcast(input, step.root, seat.stream);
    case Kind::kAllGather:
      return ranks.all_gather(input, output, seat.stream);
    case Kind::kAllToAll:
      return ranks.all_to_all(input, output, seat.stream);
    case Kind::kGather:
      return ranks.gather(input, output, step.root, seat.stream);
    case Kind::kScatter:
      return ranks.scatter(input, output, step.root, seat.stream);
    case Kind::kShift:
      return Communicator::group([&] {
        ranks.send(input, (ranks.rank() + step.root) % step.size, seat.stream);
        ranks.receive(output, (ranks.rank() + step.size - step.root) % step.size, seat.stream);
      });
  }
}

void upload_input(const Step& step, Seat& seat, const Tensor& input) {
  std::vector<int> words(input.count());
  for (std::size_t i = 0; i < words.size(); ++i) {
    const int value = step.input(seat.communicator.rank(), i);
    words[i] = step.floats ? std::bit_cast<int>(static_cast<float>(value)) : value;
  }
  seat.stream.upload(DeviceSpan(input), words);
}

void check_output(const Step& step, Seat& seat, const Tensor& output) {
  const int rank = seat.communicator.rank();
  if (!step.has_output(rank)) return;
  const std::vector<int> words = seat.stream.download<int>(DeviceSpan(output));
  for (std::size_t i = 0; i < words.size(); ++i) {
    const double value =
        step.floats ? static_cast<double>(std::bit_cast<float>(words[i])) : words[i];
    if (std::abs(value - step.output(rank, i)) < 1e-5) continue;
    FAIL() << "step " << step.number << " (kind " << static_cast<int>(step.kind) << ") gives rank "
           << rank << " of " << step.size << " " << value << " at " << i << ", not "
           << step.output(rank, i);
  }
}

void run_rank(int self, const Session& session, const std::vector<Circle>& circles,
              const std::vector<Step>& steps) {
  std::map<int, Seat> seats;
  for (int i = 0; i < std::ssize(circles); ++i) {
    const std::vector<int>& members = circles[i].members;
    const auto rank = static_cast<int>(std::ranges::find(members, self) - members.begin());
    const auto size = static_cast<int>(members.size());
    if (rank == size) continue;
    seats.emplace(
        i, Seat{Stream(session), Communicator(session, circles[i].id, rank, size, kPatience)});
  }
  std::map<int, Tensor> outputs;
  std::vector<Module> modules;
  for (const Step& step : steps) {
    if ((step.number * 7 + self) % 16 == 0) modules.emplace_back(session, idle_kernel());
    const auto seat = seats.find(step.circle);
    if (seat == seats.end()) continue;
    const auto [input, output] = tensors_for(step, session, seat->second.communicator.rank());
    upload_input(step, seat->second, input);
    queue(step, seat->second, input, output);
    outputs.emplace(step.number, output);
  }
  for (const auto& [number, output] : outputs)
    check_output(steps[number], seats.at(steps[number].circle), output);
  for (auto& [number, seat] : seats) seat.communicator.barrier(seat.stream);
}

}  // namespace

void run_random_world(const WorldShape& shape, unsigned seed, const SessionOptions& options) {
  std::mt19937 random(seed);
  const auto below = [&](std::size_t limit) { return static_cast<int>(random() % limit); };
  const std::size_t ranks = shape.broker_of.size();
  std::vector<Circle> circles(3);
  for (std::size_t i = 0; i < circles.size(); ++i) {
    std::vector<int>& members = circles[i].members;
    members.resize(ranks);
    std::iota(members.begin(), members.end(), 0);
    if (i > 0) std::ranges::shuffle(members, random);
    if (i > 1) members.resize(1 + below(ranks));
  }
  std::vector<Step> steps;
  for (int number = 0; number < shape.steps; ++number) {
    const int circle = below(shape.every_kind_in_turn ? 2 : circles.size());
    const auto size = static_cast<int>(circles[circle].members.size());
    steps.push_back({number, circle, size,
                     static_cast<Kind>(shape.every_kind_in_turn ? number % kKinds : below(kKinds)),
                     static_cast<ReduceOp>(below(5)), below(size),
                     shape.counts[below(shape.counts.size())], below(2) == 0, below(2) == 0});
  }
  concurrently(ranks, [&](int rank) {
    run_rank(rank, session_on(shape.broker_of[rank], options), circles, steps);
  });
}

}  // namespace ctxbroker::test
