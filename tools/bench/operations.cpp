#include "tools/bench/operations.hpp"

#include <vector>

namespace ctxbroker::bench {
namespace {

constexpr int kRoot = 0;
constexpr float kUnwritten = -1;

/// A whole number small enough for exact sums over 256 ranks. The period is prime, so that data
/// which lands a power of two away from its place is caught.
float input_of(int rank, std::size_t index) { return static_cast<float>(index % 8191 + rank); }

float sum_of_inputs(int ranks, std::size_t index) {
  const int sum_of_ranks = ranks * (ranks - 1) / 2;
  return static_cast<float>(ranks) * input_of(0, index) + static_cast<float>(sum_of_ranks);
}

}  // namespace

Case::Case(Operation operation, int ranks, std::size_t bytes)
    : operation_(operation), ranks_(ranks), count_(bytes / sizeof(float)) {
  if (operation == Operation::kAllGather || operation == Operation::kReduceScatter) {
    count_ = slice() * ranks;
  }
}

std::string_view Case::name() const {
  constexpr std::array<std::string_view, kOperations.size()> kNames{
      "all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "send_receive"};
  return kNames.at(static_cast<std::size_t>(operation_));
}

std::size_t Case::copy_bytes() const {
  switch (operation_) {
    case Operation::kAllReduce:
    case Operation::kSendReceive:
      return bytes() * ranks_;
    case Operation::kBroadcast:
      return bytes() * ranks_ / 2;
    case Operation::kReduce:
    case Operation::kAllGather:
    case Operation::kReduceScatter:
      return bytes() * (ranks_ + 1) / 2;
  }
  return 0;
}

Case::Tensors Case::prepare(const Session& session, int rank) const {
  std::vector<float> input(operation_ == Operation::kAllGather ? slice() : count_);
  for (std::size_t i = 0; i < input.size(); ++i) input[i] = input_of(rank, i);
  const std::size_t outputs = operation_ == Operation::kReduceScatter ? slice() : count_;

  Tensors tensors{Tensor(session, DType::kFloat32, {input.size()}),
                  Tensor(session, DType::kFloat32, {outputs})};
  session.stream().upload(tensors.input, input);
  session.stream().fill(tensors.output, kUnwritten);
  session.stream().synchronize();
  return tensors;
}

void Case::queue(Communicator& ranks, const Tensors& tensors, Stream& stream) const {
  const Tensor& input = tensors.input;
  const Tensor& output = tensors.output;
  switch (operation_) {
    case Operation::kAllReduce:
      return ranks.all_reduce(input, output, ReduceOp::kSum, stream);
    case Operation::kBroadcast:
      return ranks.broadcast(ranks.rank() == kRoot ? input : output, kRoot, stream);
    case Operation::kReduce:
      return ranks.reduce(input, output, ReduceOp::kSum, kRoot, stream);
    case Operation::kAllGather:
      return ranks.all_gather(input, output, stream);
    case Operation::kReduceScatter:
      return ranks.reduce_scatter(input, output, ReduceOp::kSum, stream);
    case Operation::kSendReceive:
      return Communicator::group([&] {
        ranks.send(input, (ranks.rank() + 1) % ranks_, stream);
        ranks.receive(output, (ranks.rank() + ranks_ - 1) % ranks_, stream);
      });
  }
}

float Case::expected(int rank, std::size_t index) const {
  switch (operation_) {
    case Operation::kAllReduce:
      return sum_of_inputs(ranks_, index);
    case Operation::kBroadcast:
      return rank == kRoot ? kUnwritten : input_of(kRoot, index);
    case Operation::kReduce:
      return rank == kRoot ? sum_of_inputs(ranks_, index) : kUnwritten;
    case Operation::kAllGather:
      return input_of(static_cast<int>(index / slice()), index % slice());
    case Operation::kReduceScatter:
      return sum_of_inputs(ranks_, rank * slice() + index);
    case Operation::kSendReceive:
      return input_of((rank + ranks_ - 1) % ranks_, index);
  }
  return kUnwritten;
}

bool Case::is_right(int rank, const Tensors& tensors, Stream& stream) const {
  const std::vector<float> output = stream.download<float>(tensors.output);
  for (std::size_t i = 0; i < output.size(); ++i) {
    if (output[i] != expected(rank, i)) return false;
  }
  return true;
}

}  // namespace ctxbroker::bench
